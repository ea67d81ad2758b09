# A board's pod hears from the servers alone, and can call nothing but their gRPC port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: boards
  namespace: tensorloft-boards
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: &servers
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: tensorloft
          podSelector:
            matchLabels:
              app.kubernetes.io/component: server
  egress:
    - to: *servers
      ports:
        - port: 7070
