//! Detectron2's `train_net.py`: flags, a config, and `KEY VALUE` pairs over it.

mod config;
mod input;
mod network;
mod solver;
mod zoo;

use std::path::Path;

use anybatch_core::{Error, Result};

use crate::NoteKind::{Differs, Translated};
use crate::flags::Takes::{One, Switch};
use crate::flags::{self, Flag};
use crate::own::Own;
use crate::settings::{Setting, Settings};
use crate::translator::Translator;
use crate::value;

const FLAGS: &[Flag] = &[
    (&["--config-file"], One),
    (&["--resume"], Switch),
    (&["--eval-only"], Switch),
    (&["--num-gpus"], One),
    (&["--num-machines"], One),
    (&["--machine-rank"], One),
    (&["--dist-url"], One),
];

pub(crate) fn translate<'a>(words: &[String], own: &'a Own) -> Result<Translator<'a>> {
    let (mut flags, others) = flags::read(words, FLAGS)?;
    let (file, pairs) = match (flags.remove("--config-file"), &others[..]) {
        (Some(flag), pairs) => (flag.text, pairs),
        (None, [file, pairs @ ..]) => (file.clone(), pairs),
        (None, []) => {
            return Err(Error::Refused("no config is given; give one like mask_rcnn_R_50_FPN_3x.yaml".into()));
        }
    };
    let (mut settings, recalled) = config::read(Path::new(&file))?;
    settings.extend(flags.into_iter().chain(overrides(pairs)?));
    let mut t = Translator::new(settings, own);
    if let Some(name) = recalled {
        t.note(
            Translated,
            &name,
            "there is no such file, so the settings that Detectron2 publishes under this name are used",
        );
    }
    network::require_rcnn(&mut t)?;
    network::translate(&mut t);
    zoo::weights(&mut t);
    input::translate(&mut t);
    t.only("--eval-only", "False", "only training is translated, and `anybatch eval` scores a run");
    let gpus = devices(&mut t);
    running(&mut t);
    solver::translate(&mut t, gpus);
    Ok(t)
}

fn overrides(words: &[String]) -> Result<Settings> {
    let (mut settings, mut words) = (Settings::new(), words.iter());
    while let Some(word) = words.next() {
        let Some((key, text)) = word.split_once('=').or_else(|| Some((word, words.next()?))) else {
            return Err(Error::Refused(format!(
                "`{word}` has no value; write KEY VALUE, and put a dataset after `--`"
            )));
        };
        settings.insert(key.to_owned(), Setting::new(&format!("{key} "), text));
    }
    Ok(settings)
}

/// Returns how many GPUs there were, over all machines.
fn devices(t: &mut Translator<'_>) -> u32 {
    let (gpus, machines) = (t.device_count("--num-gpus"), t.device_count("--num-machines"));
    let device = t.text("MODEL.DEVICE").unwrap_or("cuda".into());
    match device.strip_prefix("cuda:").and_then(value::count) {
        _ if device == "cpu" && gpus == 1 => t.flag("devices", ["cpu"], "MODEL.DEVICE"),
        _ if device == "cpu" => t.flag("devices", (0..gpus).map(|index| format!("cpu:{index}")), "MODEL.DEVICE"),
        None if device != "cuda" => t.refuse("MODEL.DEVICE", "anybatch trains on cuda or cpu; choose one"),
        _ if gpus > 1 => t.flag("devices", 0..gpus, "--num-gpus"),
        Some(index) => t.flag("devices", [index], "MODEL.DEVICE"),
        None => {}
    }
    if machines > 1 {
        t.note(
            Differs,
            "--num-machines",
            "this machine does the work of all machines; to use several machines, start the command under torchrun",
        );
    }
    t.unneeded("--machine-rank --dist-url", "workers find each other by themselves, or through torchrun");
    gpus * machines
}

/// The run's folder and workers, and the keys that belong to no section.
fn running(t: &mut Translator<'_>) {
    if t.switch("--resume", false) {
        t.bare_flag("resume", "--resume");
        t.note(Translated, "--resume", "it resumes anybatch's own run, not Detectron2's");
    }
    if let Some(folder) = t.text("OUTPUT_DIR") {
        t.out(folder.as_ref(), "OUTPUT_DIR");
    }
    t.workers("DATALOADER.NUM_WORKERS");
    t.only("VERSION", "2", "only this version of the config format is supported");
    t.unneeded("CUDNN_BENCHMARK", "anybatch chooses how a step runs");
    t.unneeded("VIS_PERIOD GLOBAL TEST.EXPECTED_RESULTS", "it does not affect the result");
}
