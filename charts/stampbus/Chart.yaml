apiVersion: v2
name: stampbus
description: Runs stampbus consumers, scales them on queue depth, and shows failed messages in kubectl
type: application
version: 0.1.0
appVersion: 0.1.0
# Selectable fields on custom resources.
kubeVersion: ">=1.31.0-0"
