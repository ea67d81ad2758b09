# One image is the server, the command line and a board's pod.
FROM python:3.13-slim-trixie AS build
WORKDIR /src
COPY requirements/bootstrap.txt requirements/server.txt requirements/
RUN python -m venv /src/tools \
    && /src/tools/bin/pip install --no-cache-dir --require-hashes -r requirements/bootstrap.txt \
    && python -m venv --without-pip /app
ENV UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 UV_SYSTEM_CERTS=1
RUN /src/tools/bin/uv pip install --python /app --require-hashes -r requirements/server.txt
COPY pyproject.toml README.md ./
COPY client client
COPY server server
COPY migrations migrations
RUN /src/tools/bin/hatchling build --target wheel \
    && /src/tools/bin/uv pip install --python /app --no-deps dist/*.whl

FROM python:3.13-slim-trixie
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /data tensorloft \
    && install --directory --owner tensorloft --group tensorloft --mode 0700 /data
COPY --from=build /app /app
ENV PATH=/app/bin:$PATH \
    TENSORLOFT_DATA=/data \
    TENSORLOFT_HOST=0.0.0.0
USER 10001:10001
VOLUME /data
EXPOSE 7070 7071
HEALTHCHECK --interval=10s --timeout=8s --start-period=60s \
    CMD ["python", "-m", "tensorloft_server.healthcheck"]
ENTRYPOINT ["tensorloft"]
CMD ["serve"]
