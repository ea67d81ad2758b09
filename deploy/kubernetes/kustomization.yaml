apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - namespaces.yaml
  - rbac.yaml
  - server.yaml
  - network-policy.yaml

# Name the image that you built and pushed.
images:
  - name: tensorloft
    newName: tensorloft
    newTag: 0.1.0

# Board pods run that same image.
replacements:
  - source:
      kind: Deployment
      fieldPath: spec.template.spec.containers.[name=server].image
    targets:
      - select: {kind: Deployment}
        fieldPaths:
          - spec.template.spec.containers.[name=server].env.[name=TENSORLOFT_KUBERNETES_IMAGE].value
