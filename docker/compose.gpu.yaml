# Pass this file after compose.yaml, on a host with the NVIDIA Container Toolkit.
x-gpu: &gpu
  deploy: {resources: {reservations: {devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]}}}

services:
  inference: *gpu
  trainer: *gpu
