# What the four jobs share. Each adds its entrypoint, and k8s/hardware sizes its workers.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: strumamba
spec:
  # A retry runs the same command on a new cluster, and so resumes from the last checkpoint.
  backoffLimit: 5
  shutdownAfterJobFinishes: true
  submitterPodTemplate:
    metadata: &metadata
      labels: {app.kubernetes.io/component: strumamba-job}
    spec:
      restartPolicy: Never
      serviceAccountName: strumamba-job
      securityContext: &user
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submitter
          image: strumamba-dist
          # This pod's shell expands the entrypoint's variables.
          envFrom:
            - configMapRef: {name: settings}
          securityContext: &unprivileged
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {cpu: "1", memory: 1Gi}
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      serviceType: ClusterIP
      # Keeps sharding and training off the pod that runs the driver.
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        metadata: *metadata
        spec:
          serviceAccountName: strumamba-job
          securityContext: *user
          terminationGracePeriodSeconds: 60
          containers:
            - name: head
              image: strumamba-dist
              envFrom: &environment
                - configMapRef: {name: settings}
                # Not needed where the service account has a cloud identity.
                - secretRef: {name: strumamba-storage, optional: true}
              securityContext: *unprivileged
              lifecycle:
                preStop:
                  exec: {command: [k8s/driver, stop]}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts: &mounts
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 4Gi}
    workerGroupSpecs:
      - groupName: workers
        # Only bounds on `replicas`: nothing scales these jobs.
        minReplicas: 1
        maxReplicas: 256
        rayStartParams: {}
        template:
          metadata: *metadata
          spec:
            serviceAccountName: strumamba-job
            securityContext: *user
            terminationGracePeriodSeconds: 60
            containers:
              - name: worker
                image: strumamba-dist
                envFrom: *environment
                securityContext: *unprivileged
                lifecycle:
                  # When the whole cluster goes, the workers must last until they have saved.
                  preStop:
                    exec: {command: [sleep, "30"]}
                volumeMounts: *mounts
