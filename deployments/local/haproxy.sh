#!/bin/sh
# Ray Serve runs this in place of HAProxy, as `haproxy.sh -db -f CONFIG ...`. See proxy.py.
# HAProxy itself fills in ${HOME}, which is the server's own folder.
# Its access log would go to a port where nothing listens, unless the operator has named another.
set -e
sed -i \
  -e "/^frontend http_frontend/,/bind /s|bind .*|bind $RAYLOOM_HAPROXY_BIND|" \
  -e 's|bind \*\{0,1\}:|bind 127.0.0.1:|' \
  -e '/^global$/a stats socket "${HOME}/haproxy" level admin' \
  -e '/^ *log 127.0.0.1:514 /d' \
  -e '/^global$/a crt-base "${HOME}"' \
  -e '/^global$/a tune.ssl.cachesize 0' \
  "$3"
exec "$RAYLOOM_HAPROXY" "$@"
