FROM python:3.14-slim-bookworm

ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1 MPLCONFIGDIR=/tmp/matplotlib

# PyPI's torch for Linux brings several GB of CUDA libraries; PyTorch's own index has a CPU build.
RUN pip install --index-url https://download.pytorch.org/whl/cpu torch

COPY . /src
RUN pip install /src

# A new named volume takes the owner of the folder that it is first mounted on.
RUN useradd --uid 1000 fedcohort && install -d -o fedcohort /state \
    && for site in coordinator cleveland hungary switzerland long-beach; do \
         install -d -o fedcohort /demo/kits/$site /demo/data/$site; done \
    && install -d -o fedcohort /kit /data /demo/study /study

USER 1000
ENTRYPOINT ["fedcohort"]
