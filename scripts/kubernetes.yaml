# Train on several nodes of Kubernetes 1.29 or newer: kubectl apply -f scripts/kubernetes.yaml
# Set the image, the two volume claims and the options. completions, parallelism and --nnodes are
# the number of nodes; --nproc-per-node and nvidia.com/gpu are the GPUs of each.
apiVersion: v1
kind: Service
metadata:
  name: conformer
spec:
  clusterIP: None # gives the pod of index 0 the DNS name conformer-0.conformer
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: conformer
---
apiVersion: batch/v1
kind: Job
metadata:
  name: conformer
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # If one pod stops, the others fail too. Each counts here, and their replacements resume the run.
  backoffLimit: 20
  podReplacementPolicy: Failed # a replacement waits for the old pod to save and release the run
  template:
    spec:
      subdomain: conformer
      restartPolicy: Never
      terminationGracePeriodSeconds: 150
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: train
          image: registry.example.com/conformer-recipe:latest
          args: # `command` would replace the image's entry point
            - torchrun
            - --nnodes=2
            - --nproc-per-node=8
            - --node-rank=$(NODE_RANK)
            - --master-addr=conformer-0.conformer
            - --master-port=29500
            - --shutdown-timeout=120 # seconds to save after SIGTERM
            - train.py
            - loss=rnnt
            - data=files
            - data.train=/data/train.jsonl
            - output_dir=/outputs/conformer
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            requests:
              cpu: "64"
              memory: 256Gi
            limits:
              cpu: "64" # divided among the pod's ranks
              nvidia.com/gpu: 8
          volumeMounts:
            - { name: data, mountPath: /data, readOnly: true }
            - { name: outputs, mountPath: /outputs }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: data
          persistentVolumeClaim: { claimName: corpus, readOnly: true }
        - name: outputs # ReadWriteMany, with file locks
          persistentVolumeClaim: { claimName: outputs }
        - name: shared-memory # for NCCL
          emptyDir: { medium: Memory, sizeLimit: 8Gi }
