# shellcheck shell=bash
# The hosts of scripts/simulate-hosts, and their servers. This runs inside that script's namespaces.
# shellcheck disable=SC2154

site=/run/hosts

nodes() { cat $site/nodes; }

on_host() {
  exec nsenter --net="/run/netns/$1" --uts="$site/$1/uts" "${@:2}"
}

add_node() {
  local name=node$1
  mkdir "$site/$name"
  touch "$site/$name/uts"
  unshare --uts="$site/$name/uts" hostname "$name"
  ip netns add "$name"
  ip -batch - <<END
link add $name type veth peer name eth0 netns $name
link set $name master switch up
END
  ip -netns "$name" -batch - <<END
link set lo up
address add 10.77.0.$1/24 dev eth0
address add fd77::$1/64 dev eth0 nodad
link set eth0 up
END
  echo "10.77.0.$1 $name" >>/etc/hosts
  echo "$name" >>$site/nodes
}

make_hosts() {
  mount -t tmpfs tmpfs /run
  mount -t tmpfs tmpfs /dev/shm # Killed processes of PyTorch and MPI leave files there.
  mkdir -p $site/{bin,disk}
  printf '127.0.0.1 localhost\n10.77.0.254 head\n' >$site/hosts
  mount --bind $site/hosts /etc/hosts
  hostname head
  ip -batch - <<END
link set lo up
link add switch type bridge
address add 10.77.0.254/24 dev switch
address add fd77::254/64 dev switch nodad
link set switch up
END
  for ((i = 1; i <= $1; i++)); do
    add_node "$i"
  done
  for name in on-host start-sshd start-slurm; do
    ln -s "$root/scripts/simulate-hosts" $site/bin/$name
  done
  export PATH=$site/bin:$PATH SLURM_CONF=$site/slurm.conf
}

# Runs a command until it succeeds.
await() {
  local deadline=$((SECONDS + 60))
  until "$@" >/dev/null 2>&1; do
    [ $SECONDS -lt $deadline ] || die "gave up on: $*; $(tail $site/*.log $site/*/*.log 2>&1)"
    sleep 0.05
  done
}

start_sshd() {
  [ ! -e $site/key ] || return 0
  mkdir -p /run/sshd
  ssh-keygen -q -t ed25519 -N '' -f $site/key
  cat >$site/sshd_config <<END
HostKey $site/key
AuthorizedKeysFile $site/key.pub
StrictModes no
PasswordAuthentication no
PermitRootLogin prohibit-password
UsePAM no
PidFile none
SetEnv HOME=$site
END
  echo "* $(cat $site/key.pub)" >$site/known_hosts
  printf 'IdentityFile %s\nUserKnownHostsFile %s\nBatchMode yes\nKexAlgorithms curve25519-sha256\n' \
    $site/key $site/known_hosts >$site/ssh_config
  mount --bind $site/ssh_config /etc/ssh/ssh_config
  for name in $(nodes); do
    on-host "$name" unshare --mount sh -c \
      "mount -t tmpfs tmpfs $site/disk && exec /usr/sbin/sshd -f $site/sshd_config -E $site/$name/sshd.log"
  done
  for name in $(nodes); do
    await ssh "$name" true
  done
}

slurm_is_ready() { [ "$(sinfo --noheader --format=%t)" = idle ]; }

start_slurm() {
  [ ! -e $site/slurm.conf ] || return 0
  mkdir -p /run/munge $site/state
  mungekey --keyfile $site/munge.key
  munged --force --key-file $site/munge.key --log-file $site/munged.log --seed-file $site/munge.seed
  cat >$site/slurm.conf <<END
ClusterName=simulated
SlurmctldHost=head
SlurmUser=root
StateSaveLocation=$site/state
SlurmctldLogFile=$site/slurmctld.log
SlurmdSpoolDir=$site/%n/spool
SlurmdPidFile=$site/%n/slurmd.pid
SlurmdLogFile=$site/%n/slurmd.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
MpiDefault=none
MailProg=/bin/true
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,bf_interval=1
NodeName=$(nodes | paste -sd,) CPUs=4 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES
END
  # Slurm only needs a device file for each GPU that it hands out.
  for gpu in 0 1 2 3; do
    ln -s /dev/null $site/gpu$gpu
  done
  echo "Name=gpu File=$site/gpu[0-3]" >$site/gres.conf
  slurmctld
  for name in $(nodes); do
    on-host "$name" slurmd
  done
  await slurm_is_ready
}
