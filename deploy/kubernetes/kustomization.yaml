# kubectl create secret generic shardserve --from-literal=token="$(openssl rand -hex 32)"
# kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, scaling.yaml]
labels:
  - pairs: { app.kubernetes.io/name: shardserve }
    includeTemplates: true
images:
  - name: shardserve
    newName: shardserve # Where you pushed the image.
    newTag: latest
