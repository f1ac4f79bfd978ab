apiVersion: v2
name: rollpool
description: The sampling service for RL post-training of LLMs
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0" # gRPC probes
