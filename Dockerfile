# Targets:
#   runtime    stampbus and its drivers; build your application's image on it
#   operator   what the chart runs
#   example    the shop in examples/
#
# Dependencies are installed from a list that changes only with pyproject.toml, so a source change rebuilds in seconds.

FROM python:3.12-slim AS base
ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

FROM base AS requirements
COPY pyproject.toml /
RUN python -c "import pathlib, tomllib; \
file = tomllib.loads(pathlib.Path('/pyproject.toml').read_text()); \
extras = file['project']['optional-dependencies']; \
lists = {'build': file['build-system']['requires'], \
         'runtime': file['project']['dependencies'] + extras['postgres'] + extras['claim-check'], \
         'operator': [name for name in extras['operator'] if not name.startswith('stampbus')]}; \
[pathlib.Path(f'/{name}.txt').write_text('\n'.join(lines)) for name, lines in lists.items()]"

FROM base AS package
COPY --from=requirements /build.txt /
RUN pip install -r /build.txt
COPY pyproject.toml README.md /source/
COPY bus /source/bus
COPY operator /source/operator
RUN pip install --no-build-isolation --no-deps --root /package /source

FROM base AS runtime-dependencies
# Process 1 gets no signal that it has yet to install a handler for, so Python would miss a SIGTERM during its imports.
RUN apt-get update -qq && apt-get install -qq -y --no-install-recommends tini && rm -rf /var/lib/apt/lists/*
ENTRYPOINT ["tini", "-s", "--"]
COPY --from=requirements /runtime.txt /tmp/
# Python's images ship the standard library without bytecode, and a read-only root could never cache it.
RUN pip install -r /tmp/runtime.txt \
    && python -m compileall -q -j 0 -x 'site-packages|/tests?/|idlelib' /usr/local/lib/python3.12 \
    && useradd --uid 65532 --no-create-home --home-dir /tmp stampbus
WORKDIR /app
ENV PYTHONPATH=/app

FROM runtime-dependencies AS operator
COPY --from=requirements /operator.txt /tmp/
RUN pip install -r /tmp/operator.txt
COPY --from=package /package /
# The operator has a thread for each queue, and glibc would give them many heaps.
ENV MALLOC_ARENA_MAX=2
USER 65532:65532
ENTRYPOINT ["tini", "-s", "--", "stampbus-operator"]
CMD ["run"]

FROM runtime-dependencies AS example
COPY examples/requirements.txt /tmp/
RUN pip install -r /tmp/requirements.txt
COPY --from=package /package /
COPY examples/shop /app/shop
RUN python -m compileall -q /app
ENV STAMPBUS_APP=shop:app
USER 65532:65532
CMD ["stampbus", "--help"]

FROM runtime-dependencies AS runtime
COPY --from=package /package /
USER 65532:65532
CMD ["stampbus", "--help"]
