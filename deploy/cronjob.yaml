# A refresh every night, in one pod. Needs Kubernetes 1.27 or later. Set the image, the claim and the sizes.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: psembed-refresh
spec:
  schedule: "15 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 21600
  jobTemplate:
    spec:
      backoffLimit: 2
      activeDeadlineSeconds: 72000
      podFailurePolicy:
        rules:
          - action: Ignore  # an eviction uses up no try
            onPodConditions: [{ type: DisruptionTarget, status: "True" }]
          - action: FailJob  # bad input, divergence and a failed gate would only happen again
            onExitCodes: { operator: In, values: [2, 3, 5] }
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext: { runAsNonRoot: true, fsGroup: 10001 }
          containers:
            - name: refresh
              image: registry.example.com/psembed:0.1.0  # built from deploy/Dockerfile
              # Not the plain command, which sizes Spark by the host's cores and memory instead of the pod's.
              command: [spark-submit, --master, "local[4,4]", --driver-memory, 4g, /opt/psembed/bin/psembed-submit.py]
              args: [refresh, /data/edges, --out, /data/vectors, --run-id, $(JOB_NAME), --keep, "7"]
              env:
                - name: JOB_NAME  # the same for each try of one night, so that a new pod resumes
                  valueFrom:
                    fieldRef:
                      fieldPath: metadata.labels['batch.kubernetes.io/job-name']
              resources:  # Spark's memory, and the servers' as `psembed plan` gives it
                requests: { cpu: "4", memory: 12Gi }
                limits: { memory: 12Gi }
              volumeMounts:
                - { name: data, mountPath: /data }
          volumes:
            - name: data
              persistentVolumeClaim: { claimName: psembed-data }
