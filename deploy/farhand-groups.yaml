# What the services of Compose files need, beside farhand.yaml:
#
#   kubectl apply --namespace NAMESPACE --filename deploy/farhand-groups.yaml
#
# It is a role of its own, since whoever may create network policies can open any pod of the namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: farhand-groups
rules:
  # A group's anchor. The cluster deletes all the rest with it.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, get, delete]
  # Which services may reach each other.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create]
  # The volumes that services share.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create, get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: farhand-groups
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: farhand-groups
subjects:
  - kind: ServiceAccount
    name: farhand
