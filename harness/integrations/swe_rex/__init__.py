"""SWE-ReX: a deployment and a runtime that are one Farhand sandbox, with no server to install in the image.

Run as a program, this package is SWE-agent's command line, with the deployment type `farhand` added.
"""

from harness.integrations.swe_rex.deployment import FarhandDeployment, FarhandDeploymentConfig
from harness.integrations.swe_rex.runtime import FarhandRuntime

__all__ = ["FarhandDeployment", "FarhandDeploymentConfig", "FarhandRuntime"]
