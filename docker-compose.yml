# Tensorloft on PostgreSQL and S3. It has no built-in password, so make two first:
#
#   (umask 077; printf 'POSTGRES_PASSWORD=%s\nS3_SECRET_KEY=%s\n' \
#       $(openssl rand -hex 24) $(openssl rand -hex 24) > .env)
#   docker compose up --detach --wait
#   docker compose exec server tensorloft user add YOUR_NAME --admin
#
# Ports are published on loopback only. docs/deploy.md says how to open them to a team.
name: tensorloft

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: tensorloft
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set it in .env, as the top of docker-compose.yml shows}

services:
  server:
    build: .
    command: [serve]
    environment:
      <<: *s3-keys
      AWS_ENDPOINT_URL: http://s3:8333
      AWS_REGION: us-east-1
      PGPASSWORD: &password ${POSTGRES_PASSWORD:?set it in .env, as the top of docker-compose.yml shows}
      TENSORLOFT_DATABASE: postgresql://tensorloft@postgres:5432/tensorloft
      TENSORLOFT_BLOBS: s3://tensorloft/store
      TENSORLOFT_PUBLIC_URL: ${PUBLIC_URL:-http://127.0.0.1:7071}
      TENSORLOFT_S3_PUBLIC_URL: ${S3_PUBLIC_URL:-http://127.0.0.1:8333}
    ports:
      - ${BIND:-127.0.0.1}:7070:7070
      - ${BIND:-127.0.0.1}:7071:7071
    volumes:
      - server:/data
    depends_on:
      postgres:
        condition: service_healthy
      bucket:
        condition: service_completed_successfully
    healthcheck:
      test: [CMD, python, -m, tensorloft_server.healthcheck]
      interval: 5s
      timeout: 8s
      start_period: 60s
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 30s
    restart: unless-stopped

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: tensorloft
      POSTGRES_PASSWORD: *password
      POSTGRES_DB: tensorloft
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, which stays closed while the image's first start sets the database up.
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, tensorloft]
      interval: 2s
      retries: 30
    restart: unless-stopped

  s3:
    image: &seaweedfs chrislusf/seaweedfs:4.18
    # Only the S3 port asks for a key, so the others stay inside the container.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -volume.max=0
      - -master.volumeSizeLimitMB=1024
      - -master.volumePreallocate=false
      - -master.telemetry=false
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
    environment: *s3-keys
    ports:
      - ${BIND:-127.0.0.1}:8333:8333
    volumes:
      - s3:/data
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 2s
      retries: 60
    stop_grace_period: 30s
    restart: unless-stopped

  # Makes the bucket, and has SeaweedFS sync each write, which by default it does not.
  bucket:
    image: *seaweedfs
    network_mode: service:s3
    entrypoint: [sh, -c]
    command:
      - >-
        printf '%s\n' 's3.bucket.create -name tensorloft'
        'fs.configure -locationPrefix /buckets/tensorloft/ -fsync -apply'
        | weed shell -master 127.0.0.1:9333
    depends_on:
      s3:
        condition: service_healthy

volumes:
  server:
  postgres:
  s3:
