# Runs `gpuprof doctor` once on each of several GPU nodes. See docs/doctor.md.
apiVersion: batch/v1
kind: Job
metadata:
  name: gpuprof-doctor
spec:
  # Set both to the number of nodes.
  completions: 8
  parallelism: 8
  # A finding fails its own pod only, which is not retried. This needs Kubernetes 1.29.
  completionMode: Indexed
  backoffLimitPerIndex: 0
  activeDeadlineSeconds: 900
  ttlSecondsAfterFinished: 3600
  template:
    metadata:
      labels:
        app: gpuprof-doctor
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app: gpuprof-doctor
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: doctor
          # Your workload's image, with gpuprof added. Copy its securityContext too: the doctor
          # reports on the container that it runs in.
          image: your-image
          # A finished pod no longer keeps others off its node, so each waits for the rest to be placed.
          command:
            - sh
            - -c
            - 'echo "node $NODE"; gpuprof doctor --timeout 60; status=$?; sleep 30; exit $status'
          env:
            - name: NODE
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          resources:
            limits:
              nvidia.com/gpu: 1
