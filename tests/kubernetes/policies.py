"""The test cluster's NetworkPolicy controller: neither Debian nor conda-forge packages a real one.

It turns the cluster's real policies into iptables rules in the node's own network namespace. It knows
`matchLabels`, peers in the same namespace, and numbered ports. It passes over namespaces whose names begin
with UNENFORCED, which so stand for a cluster whose network plug-in ignores policies.
"""

import subprocess
import time

import requests

UNENFORCED = "unenforced"


def selects(selector, pod):
    return selector.get("matchLabels", {}).items() <= pod["metadata"].get("labels", {}).items()


def allowed(rule, peers, end, neighbours):
    """The matches of iptables for one rule of a policy. With no peers or no ports, it allows any."""
    addresses = [
        f"{end} {pod['status']['podIP']}"
        for peer in rule.get(peers, ())
        for pod in neighbours
        if selects(peer["podSelector"], pod)
    ]
    ports = [f"-p {port['protocol'].lower()} --dport {port['port']}" for port in rule.get("ports", ())]
    return [
        f"{address} {port}" for address in (addresses if rule.get(peers) else [""]) for port in ports or [""]
    ]


def rules(policies, pods):
    yield ":Egress -\n:Ingress -\n-A FORWARD -m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT\n"
    yield "-A FORWARD -j Egress\n-A FORWARD -j Ingress\n"
    pods = [pod for pod in pods if pod["status"].get("podIP")]
    for pod in pods:
        address, namespace = pod["status"]["podIP"], pod["metadata"]["namespace"]
        if namespace.startswith(UNENFORCED):
            continue
        neighbours = [each for each in pods if each["metadata"]["namespace"] == namespace]
        selecting = [
            policy["spec"]
            for policy in policies
            if policy["metadata"]["namespace"] == namespace and selects(policy["spec"]["podSelector"], pod)
        ]
        for direction, peers, near, far in (("Egress", "to", "-s", "-d"), ("Ingress", "from", "-d", "-s")):
            isolating = [spec for spec in selecting if direction in spec["policyTypes"]]
            for rule in (rule for spec in isolating for rule in spec.get(direction.lower(), ())):
                for match in allowed(rule, peers, far, neighbours):
                    yield f"-A {direction} {near} {address} {match} -j RETURN\n"
            if isolating:
                yield f"-A {direction} {near} {address} -j DROP\n"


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
