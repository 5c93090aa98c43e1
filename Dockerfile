# Serves on an NVIDIA GPU. torch's wheels bring the CUDA libraries, so the host needs only its driver.
#   docker build -t xllm .
#   docker run --gpus all -p 8000:8000 -e XLLM_API_KEY=... -v xllm-cache:/home/xllm/.cache xllm MODEL
FROM python:3.12-slim

# Triton builds its launchers with a C compiler.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir torch==2.11.0
COPY packages/xllm-core /src/xllm-core
COPY packages/xllm-cuda /src/xllm-cuda
RUN pip install --no-cache-dir "/src/xllm-core[audio]" /src/xllm-cuda

RUN useradd --create-home xllm && install -d -o xllm /home/xllm/.cache
USER xllm
ENV TRITON_CACHE_DIR=/home/xllm/.cache/triton NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000
ENTRYPOINT ["xllm", "serve", "--device=cuda", "--host=0.0.0.0"]
