# All that Farhand needs in a namespace, unless sandboxes have companions (see farhand-groups.yaml):
#
#   kubectl apply --namespace NAMESPACE --filename deploy/farhand.yaml
#
# Give sandboxes a namespace of their own. Whoever may create pods in one can read its secrets.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: farhand-no-network
spec:
  podSelector:
    matchLabels:
      farhand.network: none
  policyTypes: [Ingress, Egress]
---
# For the host. No sandbox runs as this account.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: farhand
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: farhand
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, watch, delete]
  # The tunnel is a WebSocket, which begins as a GET. Newer API servers ask for create as well.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  # Why a pod is stuck, or gone.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # That the policy above is there, and that no other lets traffic through.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: farhand
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: farhand
subjects:
  - kind: ServiceAccount
    name: farhand
