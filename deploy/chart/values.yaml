# Build the images from deploy/images and push them where the cluster can pull them.
images:
  poolManager: rollpool/pool-manager:0.2.0
  dispatcher: rollpool/dispatcher:0.2.0
  sampler: rollpool/sampler-agent:0.2.0
  # By default rollpool/gateway:0.2.0. With your own dispatcher image, name this one too, or else
  # no gateway runs.
  gateway: ""
  redis: redis:7.4
  pullSecrets: [] # as in [{name: my-registry}]

# Models and limits, as in the pool-manager's --config. A change restarts nothing.
config: {}

# More variables for every service, such as OTEL_*, or HF_TOKEN from a Secret.
env: []

security:
  # No TLS and no tokens: whoever reaches a service may do anything.
  insecure: false
  # A Secret with ca.crt, tls.crt and tls.key, for serverName. By default the chart makes one.
  tlsSecret: ""
  # The one name that every service's certificate must have, whatever address it is called at.
  serverName: rollpool
  # A Secret with tokens.yaml, and the token of its service entry under `service`. By default the
  # chart makes one, with a token for `operator` and for each of these trainers.
  tokensSecret: ""
  trainers: [trainer]

# By default the store is on a volume of the pool-managers' own, which keeps them on one machine, and
# samplers fetch from them.
weights:
  # The store as s3://bucket/prefix. It needs no volume, and samplers read from the bucket.
  s3: ""
  # A Secret with the AWS_* variables for that bucket, for the pool-managers and the samplers.
  s3Secret: ""
  # Whether samplers and trainers mount the volume too, which takes ReadWriteMany. By default they
  # do with existingClaim, and if the release's claim is there already and allows it. With
  # `helm template`, which cannot see that claim, set it.
  shared: null
  # The volume's claim. By default the chart makes one.
  existingClaim: ""
  storageClass: ""
  # Allow seven copies of a full job's model: its four revisions, one that arrives, its upload and
  # one that leaves. By default a claim keeps its size, and a new one has 1Ti, for 70B.
  size: ""
  # More folders that trainers may publish or name models from, beside /mnt/rollpool/shared.
  allowPaths: []
  # More volumes for the pool-managers and the samplers, such as those folders.
  extraVolumes: []
  extraVolumeMounts: []

redis:
  # A Secret whose key `url` names an external Redis. By default the chart runs one.
  urlSecret: ""
  storageClass: ""
  size: 32Gi
  # Rewriting the append-only file can take as much memory again.
  maxmemory: 4gb
  resources:
    requests: {cpu: 500m, memory: 8Gi}

poolManager:
  replicas: 2
  # Each has a Service of its own. LoadBalancer lets trainers outside the cluster reach them.
  serviceType: ClusterIP
  resources:
    requests: {cpu: 500m, memory: 1Gi}

dispatcher:
  replicas: 2
  # For trainers that cannot reach pod IPs: each dispatcher advertises this port of its node.
  hostPort: 0
  resources:
    requests: {cpu: "1", memory: 2Gi}

gateway:
  replicas: 2 # 0 for none
  # Where agents reach it, as in https://agents.example.com. By default its Service's name.
  url: ""
  serviceType: ClusterIP
  # A Secret with tls.crt and tls.key for the host in that URL. By default the chart makes one.
  tlsSecret: ""
  # For trainers that cannot reach pod IPs: each gateway advertises this port of its node.
  hostPort: 0
  resources:
    requests: {cpu: "1", memory: 2Gi}

sampler:
  # Pods run only on nodes that match. The pool-manager adds the pin to a GPU product.
  nodeSelectorTerms:
    - matchExpressions: [{key: rollpool/role, operator: In, values: [sampler]}]
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  runtimeClassName: ""
  # More flags for the agent. They are passed as written: $(NAME) is not expanded.
  args: []
  # Each GPU has a worker process of its own, so a pod asks for this much for each.
  requestsPerGpu: {cpu: "4", memory: 16Gi}
  # For a whole pod. What is named here replaces the above. The pool-manager adds nvidia.com/gpu.
  resources: {}
  # The ranks of one engine talk through shared memory.
  sharedMemory: 16Gi
  # A claim that every node can mount, so that downloads and compiled kernels outlast a pod.
  # Without one, each pod downloads its model to its node's disk: 141 GB for 70B.
  cacheClaim: ""
  # The most that a pod's fetched weights take of its node's disk, as in 600Gi. Allow three copies
  # of a full job's model. By default four fifths of what is free.
  weightsCacheSize: ""

networkPolicy:
  enabled: true
  # Who may call the pool-managers, dispatchers and gateways: trainers, operators and node agents.
  clients: [{podSelector: {}}]
  # Who else may call the gateways' HTTP port, and no other: the sandboxes that agents run in.
  sandboxes: []
  # Who may scrape metrics.
  scrapers: [{podSelector: {}}]
