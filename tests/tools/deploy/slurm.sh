# The array script, under a real Slurm of one node. Slurm listens on every address that it finds, so
# the node has namespaces of its own, with only a loopback device. Its processes end with it.
# shellcheck disable=SC2016,SC2154

# shellcheck source=tests/tools/deploy/parts.sh
source tests/tools/deploy/parts.sh

# Unless Slurm is installed, unpacks its packages, since installing them would start its services.
need_slurm() {
    local root=$PWD/.tools/slurm packages daemon
    has slurmd && has slurmctld && return
    if [[ ! -d $root ]]; then
        has apt-get || die "put Slurm's and MUNGE's programs on the PATH"
        mapfile -t packages < <(apt-get --simulate --no-install-recommends install \
            slurmd slurmctld slurm-client munge | awk '/^Inst/ { print $2 }')
        (cd "$scratch" && quietly apt-get download "${packages[@]}") || die "apt-get could not get Slurm"
        find "$scratch" -name '*.deb' -exec dpkg --extract {} "$scratch/slurm" ';'
        # Debian's installation scripts would make these links.
        for daemon in "$scratch"/slurm/usr/sbin/*-wlm; do
            [[ ! -e $daemon ]] || ln -s "${daemon##*/}" "${daemon%-wlm}"
        done
        mkdir -p .tools
        mv "$scratch/slurm" "$root"
    fi
    slurm_plugins=$(echo "$root"/usr/lib/*/slurm-wlm)
    PATH=$PATH:$root/usr/sbin:$root/usr/bin
    export LD_LIBRARY_PATH=$slurm_plugins:${slurm_plugins%/*}
}

on_node() {
    local spaces=/proc/$node/ns
    nsenter --net="$spaces/net" --uts="$spaces/uts" --mount="$spaces/mnt" \
        --pid="$spaces/pid_for_children" env --chdir "$scratch" "$@"
}

node_is_idle() { [[ $(on_node sinfo --noheader --format %T) == idle ]]; }
queue_is_empty() { [[ $(on_node squeue --noheader 2>&1) == "" ]]; }
task_shows() { [[ $(on_node scontrol show job "$1") == *"$2"* ]]; }

start_slurm() {
    export SLURM_CONF=$scratch/slurm.conf
    mkdir "$scratch"/{state,spool}
    (umask 077 && head -c 128 /dev/urandom >"$scratch/munge.key")
    # The node claims what the script asks for, apart from a GPU.
    cat >"$SLURM_CONF" <<CONF
ClusterName=check
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
${slurm_plugins:+PluginDir=$slurm_plugins}
AuthInfo=socket=$scratch/munge.socket
StateSaveLocation=$scratch/state
SlurmdSpoolDir=$scratch/spool
SlurmctldPidFile=$scratch/slurmctld.pid
SlurmdPidFile=$scratch/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=16 RealMemory=140000
PartitionName=all Nodes=localhost Default=YES
CONF
    # The resolver gives Slurm no IPv4 address while 127.0.0.1 is the only one.
    background slurm unshare --net --uts --pid --mount-proc --kill-child bash -ec '
        ip link set lo up
        ip address add 127.0.0.2/8 dev lo
        hostname localhost
        munged --force --socket "$0/munge.socket" --key-file "$0/munge.key" \
            --pid-file "$0/munge.pid" --log-file "$0/munge.log" --seed-file "$0/munge.seed"
        slurmctld -D & slurmd -D -d "$(command -v slurmstepd)" & wait' "$scratch"
    node=$!
    await test -e "$scratch/slurmd.pid"
    await node_is_idle
    echo "  $(sinfo --version)"
}

submit() {
    on_node sbatch --parsable --gres=none --cpus-per-task=1 "$1" "$PWD/deploy/slurm/harvest.sbatch" \
        prompts.txt "${TOY_HARVEST[@]}" "${SLOWLY[@]}" --out "$2"
}

# Every process of the task dies at once, as when its node fails.
kill_task() {
    on_node bash -c 'kill -KILL $(scontrol listpids "$(squeue -h -j "$0" -o %A)" |
        awk "NR > 1 { print \$1 }")' "$1"
}

check_slurm() {
    ((EUID == 0)) || die "the check 'slurm' needs root"
    local slurm_plugins='' node array again
    need_slurm
    prepare_parts 3000
    start_slurm

    array=$(submit --array=0-2 acts)
    await_shard "$scratch/acts" 1
    kill_task "${array}_1"
    await queue_is_empty
    expect "the parts that were left alone finish" "part 2/3: harvested" \
        cat "$scratch/harvest-${array}_2.log"
    expect "reading names the part that was killed" "and part 1 is unfinished" \
        fails read_back "$scratch/acts"
    again=$(PARTS=3 submit --array=1 acts)
    await queue_is_empty
    expect "it resumes alone" "had been done" cat "$scratch/harvest-${again}_1.log"
    expect "the parts equal one harvest" "the same bytes" read_back "$scratch/acts"

    array=$(submit --array=1-2 requeued)
    await_shard "$scratch/requeued" 1
    on_node scancel --batch --signal USR1 "${array}_2" # as before the time limit
    await task_shows "${array}_2" JobState=PENDING
    on_node scontrol update JobId="${array}_2" StartTime=now # in place of two minutes' wait
    await queue_is_empty
    expect "a task that is out of time requeues itself, and resumes" "had been done" \
        cat "$scratch/harvest-${array}_2.log"
    expect "its first process was stopped" 1 grep -c harvested "$scratch/harvest-${array}_2.log"
    expect "and it does not requeue the rest" "" task_shows "${array}_1" Restarts=0
    expect "an array from 1 makes a whole harvest" "the same bytes" read_back "$scratch/requeued"

    expect "srun's tasks are parts" "part 1/2: harvested" on_node srun --ntasks 2 \
        layertap harvest prompts.txt "${TOY_HARVEST[@]}" --threads 1 --part auto --out steps
    expect "and equal one harvest" "the same bytes" read_back "$scratch/steps"
}
