"""The test cluster's NetworkPolicy controller: neither Debian nor conda-forge packages a real one.

It turns the cluster's real policies into iptables rules in the node's own network namespace. It knows
`matchLabels`, and takes any allowing rule to allow everything. It passes over namespaces whose names begin
with UNENFORCED, which so stand for a cluster whose network plug-in ignores policies.
"""

import subprocess
import time

import requests

UNENFORCED = "unenforced"


def rules(policies, pods):
    for pod in pods:
        address, namespace = pod["status"].get("podIP"), pod["metadata"]["namespace"]
        if not address or namespace.startswith(UNENFORCED):
            continue
        labels = pod["metadata"].get("labels", {}).items()
        selecting = [
            policy["spec"]
            for policy in policies
            if policy["metadata"]["namespace"] == namespace
            and policy["spec"]["podSelector"].get("matchLabels", {}).items() <= labels
        ]
        for direction, end in (("Egress", "--source"), ("Ingress", "--destination")):
            isolating = [spec for spec in selecting if direction in spec["policyTypes"]]
            if isolating and not any(spec.get(direction.lower()) for spec in isolating):
                yield f"-A FORWARD {end} {address} -j DROP\n"


def enforce(server, token, authority):
    session = requests.Session()
    session.trust_env = False
    session.headers["Authorization"] = f"Bearer {token}"
    applied = None
    while True:
        time.sleep(0.4)
        try:
            found = [
                session.get(server + path, verify=authority).json()["items"]
                for path in ("/apis/networking.k8s.io/v1/networkpolicies", "/api/v1/pods")
            ]
        except (requests.RequestException, KeyError):
            continue
        if (table := f"*filter\n{''.join(rules(*found))}COMMIT\n") != applied:
            subprocess.run(["iptables-restore"], input=table, text=True, check=True)
            applied = table
