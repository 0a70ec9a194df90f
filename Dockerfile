# docker build -t treadle .
# docker run -p 8000:8000 -v treadle-models:/models treadle HuggingFaceTB/SmolLM2-360M-Instruct -q q8
FROM python:3.12-bookworm AS build
COPY . /source
RUN python -m venv /opt/treadle && /opt/treadle/bin/pip install --no-cache-dir /source

FROM python:3.12-slim-bookworm
COPY --from=build /opt/treadle /opt/treadle
RUN useradd --create-home treadle && install -d -o treadle /models
USER treadle
ENV PATH=/opt/treadle/bin:$PATH HF_HOME=/models TREADLE_CACHE_DIR=/models/treadle
VOLUME /models
EXPOSE 8000
ENTRYPOINT ["treadle", "serve", "--host", "0.0.0.0"]
