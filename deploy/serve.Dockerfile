# The image of `farhand serve`. Build it from the repository's root: see serve.yaml.
FROM python:3.13-slim
COPY . /source
RUN pip install --no-cache-dir '/source[serve,kubernetes]' && rm -r /source
ENV FARHAND_HOME=/state HOME=/tmp
USER 10000:10000
ENTRYPOINT ["farhand"]
