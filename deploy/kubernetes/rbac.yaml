apiVersion: v1
kind: ServiceAccount
metadata:
  name: tensorloft
  namespace: tensorloft
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: run-boards
  namespace: tensorloft-boards
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, list, delete]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: run-boards
  namespace: tensorloft-boards
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: run-boards
subjects:
  - kind: ServiceAccount
    name: tensorloft
    namespace: tensorloft
