# One image contains all three components, and each target only sets the default command.
# BASE is a Debian-based image with Python 3.14 and venv.
# TORCH_INDEX is the URL of a pip index with CPU or CUDA builds of torch.
ARG BASE=python:3.14-slim-trixie

# hadolint ignore=DL3006
FROM ${BASE} AS skysift
ARG TORCH_INDEX=
# rasterio's wheel links against libexpat, which slim images omit.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends libexpat1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home skysift \
    && install --directory --owner skysift /state /state/models /models \
    && python3 -m venv /opt/skysift
ENV PATH=/opt/skysift/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY constraints.txt ./
# hadolint ignore=DL3013,DL3042
RUN pip install --constraint constraints.txt ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} torch torchvision
COPY . ./
# hadolint ignore=DL3042
RUN pip install --constraint constraints.txt '.[dask,postgres]'
USER 10001
WORKDIR /state
ENV HF_HOME=/state/huggingface XDG_CACHE_HOME=/state/compiled
ENTRYPOINT ["skysift"]

FROM skysift AS inference
EXPOSE 8001 9100
CMD ["serve", "inference", "--models", "/models", "--listen", "0.0.0.0:8001", "--metrics", "0.0.0.0:9100"]

FROM skysift AS selection
EXPOSE 8050 9100
CMD ["serve", "selection", "-w", "/state", "--imagery-root", "/imagery", "--inference", "inference:8001", \
     "--listen", "0.0.0.0:8050", "--metrics", "0.0.0.0:9100"]

FROM skysift AS trainer
CMD ["train", "--watch", "--server", "selection:8050", "--models", "/models"]
