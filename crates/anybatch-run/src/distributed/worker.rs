//! This process's place among the workers, as its launcher gives it.

use std::env;
use std::fs::File;
use std::net::IpAddr;
use std::path::PathBuf;

use anybatch_core::{Error, Result};

use super::slurm::{self, Task};
use super::variables::Variables;

/// The folder through which workers that anybatch started find each other, and report to it.
pub const RENDEZVOUS: &str = "ANYBATCH_WORKERS";
const RANKS: [&str; 4] = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"];
const MPI_RANKS: [&str; 4] =
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Launcher {
    #[default]
    Anybatch,
    /// It starts the same command again after a failure.
    Torchrun,
    Srun,
    Mpirun,
    /// Whatever else set `RANK` and `WORLD_SIZE`.
    Other,
}

impl Launcher {
    /// Whether it starts only workers of PyTorch, with all of a machine's GPUs in view, and ends all when one fails.
    /// The others start any command several times.
    pub fn supervises(self) -> bool {
        matches!(self, Self::Anybatch | Self::Torchrun)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Anybatch => "anybatch",
            Self::Torchrun => "torchrun",
            Self::Srun => "srun",
            Self::Mpirun => "mpirun",
            Self::Other => "a launcher that set RANK and WORLD_SIZE",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Worker {
    pub rank: usize,
    pub ranks: usize,
    /// Among the workers on this machine.
    pub local_rank: usize,
    /// Where the launcher does not say, the most that there can be.
    pub local_ranks: usize,
    /// The cores that a scheduler gave to this worker alone.
    pub cores: Option<usize>,
    pub launcher: Launcher,
    pub rendezvous: Option<PathBuf>,
    /// `HOST:PORT`, where the leader listens if the launcher does not supervise.
    pub address: Option<String>,
}

impl Default for Worker {
    fn default() -> Self {
        Self::of(Launcher::Anybatch, [0, 1, 0, 1])
    }
}

fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

impl Worker {
    fn of(launcher: Launcher, [rank, ranks, local_rank, local_ranks]: [usize; 4]) -> Self {
        Self { rank, ranks, local_rank, local_ranks, cores: None, launcher, rendezvous: None, address: None }
    }

    /// `None` unless this process was started as a worker.
    pub fn from_environment() -> Result<Option<Self>> {
        let variables = Variables(&|name| env::var_os(name).map(|text| text.to_string_lossy().into_owned()));
        let worker = Self::from_variables(variables, File::open("/dev/tty").is_ok())?;
        Ok(worker.map(|worker| Self { rendezvous: env::var_os(RENDEZVOUS).map(PathBuf::from), ..worker }))
    }

    /// Launchers nest, as in `srun torchrun`, and the innermost counts.
    fn from_variables(variables: Variables<'_>, has_terminal: bool) -> Result<Option<Self>> {
        let named = |launcher, names: [&str; 4]| {
            let [rank, ranks, local_rank, local_ranks] = names.map(|name| variables.required(name));
            Ok(Self::of(launcher, [rank?, ranks?, local_rank?, local_ranks?]))
        };
        if variables.text(RENDEZVOUS).is_some() {
            return named(Launcher::Anybatch, RANKS)?.checked().map(Some);
        } else if variables.text("TORCHELASTIC_RUN_ID").is_some() {
            return named(Launcher::Torchrun, RANKS)?.checked().map(Some);
        }
        let (ranks, host) = (variables.number("WORLD_SIZE")?, variables.text("MASTER_ADDR"));
        if ranks == Some(1) {
            return Ok(None);
        }
        let (task, has_rank) = (slurm::task(variables, has_terminal)?, variables.text("RANK").is_some());
        let worker = match (&task, ranks.filter(|_| has_rank)) {
            (_, None) if variables.text(MPI_RANKS[1]).is_some() => named(Launcher::Mpirun, MPI_RANKS)?,
            // Where both count the same workers, `RANK` may have been exported once for all of them, before `srun`.
            (&Some(Task { rank, ranks, local_rank, local_ranks, .. }), own) if own.is_none_or(|own| own == ranks) => {
                let cores = variables.number("SLURM_CPUS_PER_TASK")?;
                Self { cores, ..Self::of(Launcher::Srun, [rank, ranks, local_rank, local_ranks]) }
            }
            (_, Some(ranks)) => {
                let (rank, local_rank) = (variables.required("RANK")?, variables.number("LOCAL_RANK")?);
                let local_ranks = variables.number("LOCAL_WORLD_SIZE")?;
                let are_all_here = local_ranks.map_or(host.as_deref().is_some_and(is_loopback), |own| own == ranks);
                let most = if are_all_here || local_rank.is_some() { ranks } else { 1 };
                let local_ranks = local_ranks.unwrap_or(most);
                Self::of(Launcher::Other, [rank, ranks, local_rank.unwrap_or(rank % local_ranks.max(1)), local_ranks])
            }
            _ => return Ok(None),
        };
        let is_one_machine = worker.launcher != Launcher::Other && worker.local_ranks == worker.ranks;
        let (first_node, step_port) = task.map(|task| (task.host, task.port)).unzip();
        let host = host.or(is_one_machine.then(|| "127.0.0.1".into())).or(first_node.flatten());
        let address = host.zip(variables.number("MASTER_PORT")?.or(step_port)).map(|(host, port)| {
            if host.contains(':') && !host.starts_with('[') {
                format!("[{host}]:{port}")
            } else {
                format!("{host}:{port}")
            }
        });
        Self { address, ..worker }.checked().map(|worker| Some(worker).filter(|worker| worker.ranks > 1))
    }

    fn checked(self) -> Result<Self> {
        let Self { rank, ranks, local_rank, local_ranks, .. } = self;
        if rank >= ranks || local_rank >= local_ranks {
            return Err(Error::Refused(format!(
                "this process has rank {rank} of {ranks}, and local rank {local_rank} of {local_ranks}; count RANK and \
                 LOCAL_RANK from 0, up to one less than WORLD_SIZE and LOCAL_WORLD_SIZE"
            )));
        }
        Ok(self)
    }

    /// The leader writes the run folder and prints the messages.
    pub fn leads(&self) -> bool {
        self.rank == 0
    }

    /// Where the workers meet, as a URL for `torch.distributed`.
    pub fn store(&self) -> Result<String> {
        match (&self.rendezvous, &self.address) {
            (Some(folder), _) => Ok(format!("file://{}", folder.join("store").display())),
            (None, Some(address)) => Ok(format!("tcp://{address}")),
            _ if self.launcher.supervises() => Ok("env://".into()),
            _ => Err(Error::Refused(format!(
                "this is worker {} of {}, started by {}, and it cannot find the others; set MASTER_ADDR to the host of \
                 worker 0 and MASTER_PORT to a free port there, or set WORLD_SIZE=1 to train alone",
                self.rank,
                self.ranks,
                self.launcher.name()
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BATCH: &str = "SLURM_JOB_ID=10002 SLURM_NTASKS=7 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0";
    const STEP: &str = "SLURM_STEP_ID=1 SLURM_STEP_NUM_TASKS=7 SLURM_STEP_TASKS_PER_NODE=2(x2),3 SLURM_NODEID=2 \
                        SLURM_STEP_NODELIST=a[2-3]-gpu[07,09],b[1] SLURM_PROCID=5 SLURM_LOCALID=1";

    /// Later settings win.
    fn found(settings: &str, has_terminal: bool) -> String {
        let lookup = |name: &str| {
            settings.split(' ').rev().find_map(|each| Some(each.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        match Worker::from_variables(Variables(&lookup), has_terminal) {
            Ok(None) => "alone".into(),
            Ok(Some(own)) => {
                let store = own.store().unwrap_or_else(|_| "nowhere".into());
                format!("{}/{} {}/{} {store}", own.rank, own.ranks, own.local_rank, own.local_ranks)
            }
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn only_several_tasks_of_a_step_are_workers() {
        assert_eq!([BATCH, &format!("{BATCH} WORLD_SIZE=7")].map(|own| found(own, false)), ["alone"; 2]);
        let joined = "5/7 1/3 tcp://a2-gpu07:20195";
        for (more, has_terminal, wanted) in [
            ("", false, joined),
            ("RANK=0 WORLD_SIZE=7", false, joined),
            ("SLURM_PTY_PORT=1", false, joined),
            ("SLURM_PTY_PORT=1", true, "alone"),
            ("SLURM_STEP_NUM_TASKS=1", false, "alone"),
            ("WORLD_SIZE=1", false, "alone"),
            ("SLURM_STEP_NODELIST=a,b[1-2]", false, "5/7 1/3 tcp://a:20195"),
            ("MASTER_ADDR=::1 MASTER_PORT=9", false, "5/7 1/3 tcp://[::1]:9"),
            ("SLURM_STEP_TASKS_PER_NODE=7 SLURM_NODEID=0", false, "5/7 1/7 tcp://127.0.0.1:20195"),
            ("TORCHELASTIC_RUN_ID=a RANK=9 WORLD_SIZE=14 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", false, "9/14 1/2 env://"),
        ] {
            assert_eq!(found(&format!("{BATCH} {STEP} {more}"), has_terminal), wanted, "{more}");
        }
    }

    #[test]
    fn other_launchers_need_not_say_who_shares_a_machine() {
        let mpi =
            MPI_RANKS.iter().zip([3, 4, 1, 2]).map(|(name, value)| format!("{name}={value} ")).collect::<Vec<_>>();
        assert_eq!(found(&(mpi.concat() + "MASTER_ADDR=a MASTER_PORT=9"), false), "3/4 1/2 tcp://a:9");
        for (more, wanted) in [
            ("", "3/4 0/1 nowhere"),
            ("MASTER_ADDR=a", "3/4 0/1 tcp://a:9"),
            ("MASTER_ADDR=localhost", "3/4 3/4 tcp://localhost:9"),
            ("MASTER_ADDR=a LOCAL_RANK=1", "3/4 1/4 tcp://a:9"),
            ("MASTER_ADDR=a LOCAL_WORLD_SIZE=2", "3/4 1/2 tcp://a:9"),
            ("RANK=4", "rank 4 of 4"),
            ("RANK=first", "RANK is `first`"),
        ] {
            let found = found(&format!("RANK=3 WORLD_SIZE=4 MASTER_PORT=9 {more}"), false);
            assert!(found.contains(wanted), "{more}: {found}");
        }
    }
}
