name: shop
services:
  db:
    image: postgres
    pull_policy: never
    user: postgres
    environment: {PGDATA: /tmp/data}
    volumes: [data:/tmp]
    stop_signal: SIGINT
    command:
      - sh
      - -ec
      - |
        [ -d $$PGDATA ] || { initdb -N -A trust --no-locale; echo 'host all all all trust' >>$$PGDATA/pg_hba.conf; }
        exec postgres -c listen_addresses=0.0.0.0 -c unix_socket_directories=/tmp -c jit=off
  web:
    image: web
    pull_policy: never
    init: true
    depends_on: [db]
    ports: ["8080:80"]
volumes:
  data:
