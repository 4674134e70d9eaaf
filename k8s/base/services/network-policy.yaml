apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: nothing-but-dns
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: jobs
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: strumamba-job}
  policyTypes: [Ingress, Egress]
  ingress:
    # Ray, Gloo and NCCL choose their ports as they go.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: strumamba-job}
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports: [{port: 8265}]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: strumamba-job}
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: mlflow}
      ports: [{port: 5000}]
    # The object store. Narrow this to its addresses if you can, and add its port if it differs.
    - ports: [{port: 443}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mlflow
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: mlflow}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: strumamba-job}
      ports: [{port: 5000}]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: mlflow-database}
      ports: [{port: 5432}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mlflow-database
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: mlflow-database}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: mlflow}
      ports: [{port: 5432}]
