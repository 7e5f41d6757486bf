//! What is measured in the guest, and beside what.

pub const PROGRAMS: &str = "/tests/workloads/bench";
pub const PERIOD_NS: u64 = 200_000;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Group {
    /// sframe record and the drop-in at 32 and 96 frames, beside frame pointers
    Frames,
    /// The same depths beside perf's `fp,defer` and `dwarf`
    Others,
    /// Lua and python3 beside `dwarf`, and python3 from recording to report
    Programs,
    /// Ten times the frames, libraries and CPUs
    Scale,
    /// 100 and 1,000 processes, and 100 threads
    Processes,
    /// Whole recordings with nothing left out, redis among them, and a storm of forks
    Whole,
    /// fork, exec and exit with the module idle
    Idle,
    /// How long tables hold up a program, profiled or not
    Stalls,
    /// A sample with Python's frames, beside py-spy and beside one without
    Scripts,
    /// An allocation under --heap, beside heaptrack and a bpftrace script
    Heap,
    /// sframe agent among 1,000 processes beside perf, under churn, and on short processes
    Agent,
    /// The library on the host, beside libsframe, framehop and libunwind
    Native,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Recorder {
    Sframe,
    /// Stock `perf record -g` with the module loaded.
    DropIn,
    Fp,
    Defer,
    Dwarf,
}

impl Recorder {
    pub fn name(self) -> &'static str {
        match self {
            Recorder::Sframe => "sframe",
            Recorder::DropIn => "drop-in",
            Recorder::Fp => "fp",
            Recorder::Defer => "fp,defer",
            Recorder::Dwarf => "dwarf",
        }
    }

    pub fn needs_module(self) -> bool {
        matches!(self, Recorder::Sframe | Recorder::DropIn)
    }

    /// The peers that need them get a build with frame pointers.
    pub fn needs_frame_pointers(self) -> bool {
        matches!(self, Recorder::Fp | Recorder::Defer)
    }

    pub fn command(self) -> String {
        // Build IDs would have perf read all samples a second time.
        let perf = |kind| format!("perf record --no-buildid --no-bpf-event --call-graph {kind}");
        let recorder = match self {
            Recorder::Sframe => "sframe record".to_owned(),
            Recorder::DropIn => perf("fp"),
            _ => perf(self.name()),
        };
        format!("{recorder} -e cpu-clock -c {PERIOD_NS} -o perf.data --")
    }

    /// The command that unwinds, if that is left to do, and names each frame.
    pub fn report(self) -> &'static str {
        match self {
            Recorder::Sframe => "sframe report --format folded",
            _ => "perf script --no-inline",
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Workload {
    /// The arguments of `deep.c`.
    Deep {
        scene: &'static str,
        count: u32,
        depth: u32,
    },
    Lua,
    Python,
}

impl Workload {
    pub fn steady(depth: u32) -> Workload {
        Workload::scene("steady", 1, depth)
    }

    pub fn shifting(depth: u32) -> Workload {
        Workload::scene("shifting", 1, depth)
    }

    fn scene(scene: &'static str, count: u32, depth: u32) -> Workload {
        Workload::Deep {
            scene,
            count,
            depth,
        }
    }

    pub fn name(self) -> String {
        match self {
            Workload::Deep {
                scene,
                count: 1,
                depth,
            } => format!("{depth} deep, {scene}"),
            Workload::Deep { scene, count, .. } => format!("{count} {scene}"),
            Workload::Lua => "Lua".to_owned(),
            Workload::Python => "python3".to_owned(),
        }
    }

    /// Lacks only the number of turns.
    pub fn command(self, frame_pointers: bool) -> String {
        let build = if frame_pointers { "fp" } else { "sframe" };
        match self {
            Workload::Deep {
                scene,
                count,
                depth,
            } => format!("deep-{build} {scene} {count} {depth}"),
            Workload::Lua => format!("/tests/workloads/lua {PROGRAMS}/work.lua"),
            Workload::Python => "python3 -c \"$PYTHON_WORK\"".to_owned(),
        }
    }
}

/// One line of the table: one of ours beside a peer.
#[derive(Clone, Copy)]
pub struct Pair {
    pub workload: Workload,
    pub cpus: u32,
    pub recorders: [Recorder; 2],
}

/// The depths of the plot.
pub const DEPTHS: [u32; 4] = [32, 96, 320, 1000];

pub fn pairs(group: Group, can_defer: bool) -> Vec<Pair> {
    use Recorder::{Defer, DropIn, Dwarf, Fp, Sframe};
    let all = |workloads: &[Workload], recorders, cpus| -> Vec<Pair> {
        let pair = |&workload| Pair {
            workload,
            cpus,
            recorders,
        };
        workloads.iter().map(pair).collect()
    };
    let (steady, shifting) = (DEPTHS.map(Workload::steady), DEPTHS.map(Workload::shifting));
    let random = [32, 96].map(|depth| Workload::scene("random", 1, depth));
    let threads = Workload::scene("threads", 100, DEPTHS[0]);
    let crowd = |scene| [100, 1000].map(|count| Workload::scene(scene, count, DEPTHS[0]));
    let defers = if can_defer { 2 } else { 0 };
    let lists = match group {
        Group::Frames => vec![
            all(&steady[..2], [Sframe, Fp], 1),
            all(&shifting[..2], [Sframe, Fp], 1),
            all(&random, [Sframe, Fp], 1),
            all(&steady[..2], [DropIn, Fp], 1),
            all(&random, [DropIn, Fp], 1),
        ],
        Group::Others => vec![
            all(&steady[..defers], [Sframe, Defer], 1),
            all(&steady[..2], [Sframe, Dwarf], 1),
        ],
        Group::Programs => vec![all(&[Workload::Lua, Workload::Python], [Sframe, Dwarf], 1)],
        Group::Scale => vec![
            all(&steady[2..], [Sframe, Fp], 1),
            all(&shifting[2..], [Sframe, Fp], 1),
            all(&crowd("libraries"), [Sframe, Fp], 1),
            all(&steady[..1], [Sframe, Fp], 10),
        ],
        Group::Processes => vec![
            all(&crowd("processes"), [Sframe, Fp], 1),
            all(&[threads], [Sframe, Fp], 1),
        ],
        Group::Idle
        | Group::Whole
        | Group::Stalls
        | Group::Scripts
        | Group::Heap
        | Group::Agent
        | Group::Native => Vec::new(),
    };
    lists.concat()
}
