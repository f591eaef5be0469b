# The test service for nginx. tests/real/test_web_servers.py describes it.
# nginx reads no variables, so each replica writes a config of its own under TMPDIR.
set -eu
prefix=$TMPDIR/$TOWPATH_REPLICA
mkdir -p "$prefix"
printf 'data: %s\n\n' 0 1 2 3 4 >"$prefix/events"

cat >"$prefix/nginx.conf" <<CONFIG
daemon off;
user $(id -un) $(id -gn);
pid nginx.pid;
events {}
http {
    access_log off;
    client_body_temp_path temp;
    fastcgi_temp_path temp;
    proxy_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;
    server {
        listen $HOST:$PORT;
        add_header x-version $VERSION;
        # nginx answers before it has read the body.
        location / { return 200 \$content_length; }
        # The headers use up the first second's bytes, so the events follow later.
        location /events { root .; limit_rate 270; }
    }
}
CONFIG
exec nginx -p "$prefix" -c nginx.conf -e stderr
