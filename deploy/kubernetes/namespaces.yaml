apiVersion: v1
kind: Namespace
metadata:
  name: tensorloft
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Whoever may create a pod can read every secret beside it, so boards get a namespace with none.
apiVersion: v1
kind: Namespace
metadata:
  name: tensorloft-boards
  labels:
    pod-security.kubernetes.io/enforce: restricted
