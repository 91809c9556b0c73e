//! This process as a task of `srun`.

use std::iter::repeat_n;

use anybatch_core::{Error, Result};

use super::variables::Variables;

/// Below the ports that Linux gives to outgoing connections.
const FIRST_PORT: usize = 20_000;
const PORTS: usize = 10_000;
/// Spreads jobs out, so that one's steps do not take the next one's ports.
const PORTS_A_JOB: usize = 97;

pub(super) struct Task {
    pub(super) rank: usize,
    pub(super) ranks: usize,
    pub(super) local_rank: usize,
    pub(super) local_ranks: usize,
    /// That of task 0, if it is known.
    pub(super) host: Option<String>,
    /// The same for every task of the step.
    pub(super) port: usize,
}

/// In a list like `4(x2),3`.
fn tasks_on(node: usize, list: &str) -> Option<usize> {
    let counts = |part: &str| {
        let (tasks, nodes) = part.trim_end_matches(')').split_once("(x").unwrap_or((part, "1"));
        Some(repeat_n(tasks.parse::<usize>().ok()?, nodes.parse().ok()?))
    };
    list.split(',').map_while(counts).flatten().nth(node)
}

/// In a list like `rack[2-3]-gpu[07,09],login`.
fn first_host(list: &str) -> String {
    let (mut host, mut rest) = (String::new(), list);
    while let Some((name, ranges)) = rest.split_once('[').filter(|(name, _)| !name.contains(',')) {
        let (ranges, after) = ranges.split_once(']').unwrap_or((ranges, ""));
        host.extend([name, ranges.split([',', '-']).next().unwrap_or_default()]);
        rest = after;
    }
    host + rest.split(',').next().unwrap_or_default()
}

/// `None` unless `srun` started several. The script of `sbatch` has `SLURM_NTASKS` too, but runs once, and has no step.
pub(super) fn task(variables: Variables<'_>, has_terminal: bool) -> Result<Option<Task>> {
    let Some(ranks @ 2..) = variables.number("SLURM_STEP_NUM_TASKS")? else { return Ok(None) };
    // In `srun --pty bash`, only task 0 has the shell. An `srun` from there inherits the variable, but not the terminal.
    if has_terminal && variables.text("SLURM_PTY_PORT").is_some() {
        return Ok(None);
    }
    let (list, node) =
        (variables.text("SLURM_STEP_TASKS_PER_NODE").unwrap_or_default(), variables.required("SLURM_NODEID")?);
    let local_ranks = tasks_on(node, &list).ok_or_else(|| {
        Error::Refused(format!(
            "SLURM_STEP_TASKS_PER_NODE is `{list}`, with no count for node {node}; leave it to srun"
        ))
    })?;
    let [job, step] =
        ["SLURM_JOB_ID", "SLURM_STEP_ID"].map(|name| variables.number(name).ok().flatten().unwrap_or(0) % PORTS);
    Ok(Some(Task {
        rank: variables.required("SLURM_PROCID")?,
        ranks,
        local_rank: variables.required("SLURM_LOCALID")?,
        local_ranks,
        host: variables.text("SLURM_STEP_NODELIST").map(|list| first_host(&list)),
        port: FIRST_PORT + (job * PORTS_A_JOB + step) % PORTS,
    }))
}
