//! `--devices`, as people write it, against what the machine has.

use anybatch_core::{Error, Result};
use anybatch_run::{Launcher, Worker};

use crate::machine::Machine;

const CPU: &str = "cpu";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Wanted {
    /// Numbered, so that several workers can share the cores.
    Cpu(usize),
    Gpu(usize),
}

fn parse(word: &str) -> Option<Wanted> {
    match word.to_ascii_lowercase().split_once(':').unwrap_or((&word.to_ascii_lowercase(), "0")) {
        (CPU, number) => number.parse().ok().map(Wanted::Cpu),
        ("cuda", index) => index.parse().ok().map(Wanted::Gpu),
        _ => word.parse().ok().map(Wanted::Gpu),
    }
}

/// A launcher that does not supervise may give each worker its own view of the GPUs, or not say how many share them.
fn for_unsupervised(wanted: Vec<Wanted>, is_default: bool, machine: &Machine, worker: &Worker) -> Vec<Wanted> {
    // A MIG instance is not listed.
    let list = machine.cuda_visible_devices.as_ref().filter(|_| machine.unlisted.is_some());
    let visible = list.map_or(machine.gpus.len(), |list| list.split(',').count());
    match wanted[..] {
        [own @ Wanted::Gpu(_), ..] if wanted.len() == 1 || (is_default && visible == 1) => {
            vec![own; worker.local_ranks]
        }
        [Wanted::Gpu(_), ..] if is_default && worker.launcher == Launcher::Other => {
            wanted.into_iter().take(visible.max(worker.local_rank + 1)).collect()
        }
        _ => wanted,
    }
}

/// What to do if the launcher started another number of workers on this machine than there are devices.
fn miscount(worker: &Worker, named: usize) -> Option<String> {
    let Worker { launcher, local_rank, local_ranks, .. } = *worker;
    let flag = match launcher {
        Launcher::Other => {
            let remedy = "start one process per device, each with its LOCAL_RANK, and set LOCAL_WORLD_SIZE";
            let why = format!("this is worker {local_rank} of {local_ranks} here, with {named} devices; {remedy}");
            return (named <= local_rank || named > local_ranks).then_some(why);
        }
        Launcher::Srun => "--ntasks-per-node",
        Launcher::Mpirun => "--npernode",
        Launcher::Anybatch | Launcher::Torchrun => "--nproc-per-node",
    };
    let started = if local_ranks == 1 { "1 worker".into() } else { format!("{local_ranks} workers") };
    (named != local_ranks).then(|| format!("{} started {started} here; pass it {flag} {named}", launcher.name()))
}

/// The device of each worker on this machine: `cpu`, `cuda:N`, or a GPU's UUID.
pub(crate) fn choose(words: &[String], machine: &Machine, worker: Option<&Worker>) -> Result<Vec<String>> {
    let words: Vec<_> = words.iter().flat_map(|word| word.split([',', ' '])).filter(|word| !word.is_empty()).collect();
    let refuse = |why: String| {
        let flag = if words.is_empty() { String::new() } else { format!("--devices {}: ", words.join(" ")) };
        Error::Refused(format!("{flag}{why}. This machine has:\n  {}", machine.table().replace('\n', "\n  ")))
    };
    let (started, has_gpu) =
        (worker.map(|worker| worker.local_ranks), !machine.gpus.is_empty() || machine.unlisted.is_some());
    let each = |kind: fn(usize) -> Wanted, count: usize| (0..count).map(kind).collect();
    let wanted: Vec<_> = match words[..] {
        [] if has_gpu => each(Wanted::Gpu, started.unwrap_or(1)),
        [] | [CPU] => each(Wanted::Cpu, started.unwrap_or(1)),
        ["all"] if machine.unlisted.is_some() => {
            return Err(refuse("the GPUs cannot be counted; give their indices".into()));
        }
        ["all"] if has_gpu => each(Wanted::Gpu, machine.gpus.len()),
        ["all"] => each(Wanted::Cpu, started.unwrap_or(1)),
        _ => {
            let unknown =
                |word| refuse(format!("`{word}` names no device; give GPUs' indices, such as 0 1, all, or cpu"));
            words.iter().map(|word| parse(word).ok_or_else(|| unknown(word))).collect::<Result<_>>()?
        }
    };
    if (1..wanted.len()).any(|at| wanted[..at].contains(&wanted[at])) {
        return Err(refuse("a device is named twice; two workers on the CPU are cpu:0 cpu:1".into()));
    } else if wanted.iter().any(|each| matches!(each, Wanted::Cpu(_)) != matches!(wanted[0], Wanted::Cpu(_))) {
        return Err(refuse("a CPU worker would slow the GPUs down; name only GPUs or only CPUs".into()));
    }
    let wanted = match worker.filter(|worker| !worker.launcher.supervises()) {
        Some(worker) => for_unsupervised(wanted, words.is_empty(), machine, worker),
        None => wanted,
    };
    if let Some(why) = worker.and_then(|worker| miscount(worker, wanted.len())) {
        return Err(refuse(why));
    }
    let name = |wanted: &Wanted| match (*wanted, &machine.problem) {
        (Wanted::Cpu(_), _) => Ok(CPU.to_owned()),
        (Wanted::Gpu(index), _) if index >= machine.gpus.len() && machine.unlisted.is_none() => {
            Err(refuse(format!("there is no GPU {index}; the flag takes indices, not a count, or cpu")))
        }
        (Wanted::Gpu(_), Some(problem)) => Err(refuse(format!("{problem}, or pass --devices cpu"))),
        (Wanted::Gpu(index), None) => match machine.gpus.get(index) {
            Some(gpu) => machine.device_name(gpu).map_err(refuse),
            None => Ok(format!("cuda:{index}")),
        },
    };
    wanted.iter().map(name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::{Cpu, Gpu};

    fn machine(gpus: usize) -> Machine {
        let gpu = |index| {
            let uuid = Some(format!("GPU-{index}"));
            Gpu { index, name: "card".into(), uuid, ..Gpu::default() }
        };
        let (cpu, gpus) = (Cpu { cores: 2, free_bytes: 1, total_bytes: 1 }, (0..gpus).map(gpu).collect());
        Machine { cpu, gpus, unlisted: None, problem: None, cuda_visible_devices: None }
    }

    fn chosen(text: &str, machine: &Machine, started: Option<usize>) -> String {
        let worker = started.map(|local_ranks| Worker { local_ranks, ..Worker::default() });
        choose(&[text.to_owned()], machine, worker.as_ref())
            .map_or_else(|error| error.to_string(), |names| names.join(" "))
    }

    #[test]
    fn an_index_is_a_gpu_and_never_a_count() {
        for (text, gpus, started, wanted) in [
            ("2", 3, None, "GPU-2"),
            ("CUDA:1,0", 3, None, "GPU-1 GPU-0"),
            ("all", 2, None, "GPU-0 GPU-1"),
            ("", 2, None, "GPU-0"),
            ("", 0, None, "cpu"),
            ("cpu:0 cpu:1", 2, None, "cpu cpu"),
            ("", 3, Some(2), "GPU-0 GPU-1"),
            ("cpu", 3, Some(2), "cpu cpu"),
        ] {
            assert_eq!(chosen(text, &machine(gpus), started), wanted);
        }
        let scheduled = Machine { cuda_visible_devices: Some("5,3".into()), ..machine(2) };
        assert_eq!(chosen("1", &scheduled, None), "cuda:1");
    }

    #[test]
    fn a_task_may_see_all_gpus_or_only_its_own() {
        for (launcher, text, gpus, wanted) in [
            (Launcher::Srun, "", 4, "GPU-1"),
            (Launcher::Srun, "", 1, "GPU-0"),
            (Launcher::Srun, "all", 1, "GPU-0"),
            (Launcher::Srun, "2", 4, "GPU-2"),
            (Launcher::Srun, "", 2, "there is no GPU 2"),
            (Launcher::Srun, "0 1", 4, "srun started 4 workers here; pass it --ntasks-per-node 2"),
            (Launcher::Other, "", 2, "GPU-1"),
            (Launcher::Other, "all", 8, "start one process per device"),
            (Launcher::Torchrun, "", 1, "there is no GPU 1"),
        ] {
            let worker = Worker { launcher, local_rank: 1, local_ranks: 4, ..Worker::default() };
            let found = choose(&[text.to_owned()], &machine(gpus), Some(&worker));
            let found = found.map_or_else(|error| error.to_string(), |names| names[1].clone());
            assert!(found.contains(wanted), "{launcher:?} {text} {gpus}: {found}");
        }
    }

    #[test]
    fn a_refusal_lists_what_there_is() {
        for (text, started, words) in [
            ("0 1", None, "there is no GPU 1"),
            ("gpu", None, "names no device"),
            ("0 0", None, "named twice"),
            ("0 cpu", None, "name only GPUs"),
            ("0", Some(2), "--nproc-per-node 1"),
        ] {
            let refusal = chosen(text, &machine(1), started);
            assert!(refusal.contains(words) && refusal.contains("0    card"), "{refusal}");
        }
    }
}
