"""Works out which network policies apply to a pod, and whether they deny all traffic. No I/O."""

from collections.abc import Mapping, Sequence
from typing import Any

from harness.sandbox.engines.kubernetes.manifest import NETWORK_LABEL

Policy = dict[str, Any]

DENY_ALL: Policy = {
    "apiVersion": "networking.k8s.io/v1",
    "kind": "NetworkPolicy",
    "metadata": {"name": "farhand-no-network"},
    "spec": {"podSelector": {"matchLabels": {NETWORK_LABEL: "none"}}, "policyTypes": ["Ingress", "Egress"]},
}


def selecting(policies: Sequence[Policy], labels: Mapping[str, str]) -> list[Policy]:
    """The policies that apply to a pod with these labels."""
    return [policy for policy in policies if _selects(policy["spec"].get("podSelector", {}), labels)]


def isolated_directions(policies: Sequence[Policy]) -> set[str]:
    """Which of "Ingress" and "Egress" the policies restrict."""
    return {direction for policy in policies for direction in policy["spec"]["policyTypes"]}


def allowing(policies: Sequence[Policy]) -> list[str]:
    """The names of those that let something through. Policies add up, so none can take that back."""
    return [
        policy["metadata"]["name"]
        for policy in policies
        if any(policy["spec"].get(direction.lower()) for direction in policy["spec"]["policyTypes"])
    ]


def _selects(selector: Mapping[str, Any], labels: Mapping[str, str]) -> bool:
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        _holds(expression, labels) for expression in selector.get("matchExpressions", ())
    )


def _holds(expression: Mapping[str, Any], labels: Mapping[str, str]) -> bool:
    key, operator = expression["key"], expression["operator"]
    found = labels.get(key) in expression["values"] if operator in ("In", "NotIn") else key in labels
    return found == (operator in ("In", "Exists"))
