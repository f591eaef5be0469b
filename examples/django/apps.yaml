# A Django app with a worker, a job and an internal service. Each node needs uv.
#
#   printf postgresql://USER:PASSWORD@HOST/shop | towpath secret set DATABASE_URL
#   printf redis://HOST:6379 | towpath secret set REDIS_URL
#   openssl rand -hex 32 | towpath secret set SECRET_KEY
#   towpath apply examples/django/apps.yaml --wait
#   curl -d item=rope http://NODE/orders
#   towpath run web -- .venv/bin/python manage.py shell
project: shop

x-code: &code
  source: .
  prepare: uv venv --allow-existing && uv pip install --python .venv --requirement requirements.txt
  secrets: [DATABASE_URL, REDIS_URL, SECRET_KEY]

apps:
  web:
    <<: *code
    pre_deploy: .venv/bin/python manage.py migrate
    command: .venv/bin/gunicorn shop.wsgi --bind $HOST:$PORT --threads 4
    route: /
    health: /orders
    replicas: 3

  prices:
    <<: *code
    command: .venv/bin/gunicorn prices:application --bind $HOST:$PORT
    internal: true

  worker:
    <<: *code
    kind: worker
    command: .venv/bin/python manage.py work
    links: {PRICES_URL: prices}

  report:
    <<: *code
    kind: job
    command: .venv/bin/python manage.py report
    schedule: "0 3 * * *"
    timezone: Europe/Berlin
