set -eu
cd /workspace
postgres=$(echo /usr/lib/postgresql/*)
files="$postgres/bin/postgres $postgres/bin/initdb $postgres/bin/psql $postgres/lib/plpgsql.so $postgres/lib/dict_snowball.so"
libraries=$(ldd $files | grep -o '[[:space:]]/[^ ]*' | sort -u)
root=/dev/shm/root
mkdir -p $root/bin
mkdir -m 1777 $root/tmp
cp /bin/busybox $root/bin
for program in sh chmod httpd; do ln -s busybox $root/bin/$program; done
{ tar -ch $files $libraries /etc/passwd /etc/group /usr/share/postgresql /usr/share/zoneinfo/UTC; } 2>/dev/null | tar -xC $root
tar -cC $root . | docker import -c "ENV PATH=$postgres/bin:/bin" - postgres
rm -r $root
docker build -t web .
docker compose up -d
until docker exec shop-db-1 psql -h db -U postgres -c '' 2>/dev/null; do
	[ "$(docker inspect -f '{{.State.Running}}' shop-db-1)" = true ] || { docker logs shop-db-1; exit 1; }
	sleep 1
done
docker exec shop-db-1 psql -h db -U postgres -c "CREATE TABLE items AS
	SELECT n AS id, 'item ' || n AS name, n AS stock FROM generate_series(1, 10000) n"
