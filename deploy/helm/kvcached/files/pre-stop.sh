# pre-stop.sh SECONDS [ARENA]: drain what the pod's end would lose.
#
# A pod is not told why it stops. But a janitor stays through an upgrade, and removes the arena when
# the node or the release goes. Both pods are then stopped at about the same time, hence the wait.
for _ in ${2:+1 2 3 4 5 6}; do
    if [ -e "$2.leaving" ] || [ ! -e "$2" ]; then
        exec kvcached drain --seconds "$1"
    fi
    sleep 0.5
done
exec kvcached drain --seconds "$1" --restart
