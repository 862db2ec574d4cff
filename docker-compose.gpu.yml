# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
services:
  tailrace:
    build:
      args:
        TORCH_INDEX: ""
    image: tailrace:cuda
    environment:
      TAILRACE_DEVICE: cuda  # a GPU that is missing is then an error
    shm_size: 2gb  # for NCCL, between ranks
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
