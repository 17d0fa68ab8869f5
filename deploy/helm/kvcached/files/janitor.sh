# janitor.sh ARENA: on SIGTERM, remove a warm arena unless another janitor has taken over.
set -eu
arena=$1
exec 9<"$(dirname "$arena")"
flock --shared 9
rm -f "$arena.leaving"
trap 'kill $!' TERM
sleep infinity 9<&- &
echo "watching $arena"
wait || true
if ! flock --exclusive --nonblock 9; then
    echo "keeping $arena for the next daemon"
    exit 0
fi
touch "$arena.leaving"  # For pre-stop.sh.
# The daemon locks the ledger. If it outlasts the wait, its memory goes back when it exits.
[ ! -e "$arena.ledger" ] || flock --timeout 15 "$arena.ledger" true || true
rm -f "$arena" "$arena.ledger" "$arena.leaving"
echo "removed $arena"
