# One server on this machine's loopback, for those who have a token in the file private/tokens here.
name: layertap

services:
  server:
    image: layertap:cpu
    build:
      context: ../..
      target: cpu
    environment:
      LAYERTAP_MODEL: ${LAYERTAP_MODEL:-openai-community/gpt2}
      LAYERTAP_TOKEN_FILE: /run/secrets/tokens
      HF_TOKEN:
    ports:
      - 127.0.0.1:50051:50051
    volumes:
      - models:/var/cache/layertap
    secrets:
      - tokens
    restart: unless-stopped
    stop_grace_period: 330s # longer than --drain-seconds
    read_only: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]

volumes:
  models:

secrets:
  tokens:
    file: private/tokens
