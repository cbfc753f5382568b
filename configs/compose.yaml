# kvgrove with PostgreSQL. Not yet run: no container engine was at hand.
#
#     export KVGROVE_ADMIN_KEY=... KVGROVE_MASTER_KEY=... POSTGRES_PASSWORD=...
#     docker compose -f configs/compose.yaml up --build
name: kvgrove

services:
  kvgrove:
    build: ..
    ports: ["127.0.0.1:8000:8000"]
    environment:
      KVGROVE_MODEL: ${KVGROVE_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      KVGROVE_ADMIN_KEY: ${KVGROVE_ADMIN_KEY:?see docs/reference/deployment.md}
      KVGROVE_MASTER_KEY: ${KVGROVE_MASTER_KEY:?see docs/reference/deployment.md}
      KVGROVE_DATABASE_URL: postgresql://kvgrove@postgres/kvgrove
      PGPASSWORD: ${POSTGRES_PASSWORD:?see docs/reference/deployment.md}
      KVGROVE_LOG_FORMAT: json
    volumes: ["data:/data"]
    init: true
    restart: unless-stopped
    stop_grace_period: 45s # the drain, and the last writes
    depends_on:
      postgres: {condition: service_healthy}

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: kvgrove
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?see docs/reference/deployment.md}
    volumes: ["database:/var/lib/postgresql/data"]
    restart: unless-stopped
    healthcheck:
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "kvgrove"]
      interval: 2s
      retries: 30

volumes:
  data:
  database:
