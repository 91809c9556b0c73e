//! pytorch-ssd's `train_ssd.py`, with the flags that its later versions and its multi-GPU patch add.

use std::path::Path;

use anybatch_core::Result;

use crate::NoteKind::{Differs, Translated};
use crate::flags::Takes::{One, Several, Switch};
use crate::flags::{self, Flag};
use crate::own::Own;
use crate::translator::{Translator, amount};
use crate::value;

const FLAGS: &[Flag] = &[
    (&["--dataset-type"], One),
    (&["--datasets", "--data"], Several),
    (&["--balance-data"], Switch),
    (&["--net"], One),
    (&["--resolution"], One),
    (&["--freeze-base-net"], Switch),
    (&["--freeze-net"], Switch),
    (&["--mb2-width-mult"], One),
    (&["--base-net"], One),
    (&["--pretrained-ssd"], One),
    (&["--resume"], One),
    (&["--lr", "--learning-rate"], One),
    (&["--momentum"], One),
    (&["--weight-decay"], One),
    (&["--gamma"], One),
    (&["--base-net-lr"], One),
    (&["--extra-layers-lr"], One),
    (&["--scheduler"], One),
    (&["--milestones"], One),
    (&["--t-max"], One),
    (&["--batch-size"], One),
    (&["--num-epochs", "--epochs"], One),
    (&["--num-workers", "--workers"], One),
    (&["--validation-epochs"], One),
    (&["--validation-mean-ap"], Switch),
    (&["--debug-steps"], One),
    (&["--use-cuda"], Switch),
    (&["--gpu-devices"], Several),
    (&["--checkpoint-folder", "--model-dir"], One),
    (&["--log-level"], One),
];

const PUBLISHED: &str = "mobilenet-v1-ssd-mp-0_675.pth";

pub(crate) fn translate<'a>(words: &[String], own: &'a Own) -> Result<Translator<'a>> {
    let mut t = Translator::new(flags::read_all(words, FLAGS)?, own);
    data(&mut t);
    network(&mut t);
    weights(&mut t);
    learning_rates(&mut t);
    schedule(&mut t);
    placement(&mut t);
    Ok(t)
}

fn data(t: &mut Translator<'_>) {
    t.word("--dataset-type", &["open_images", "voc"]);
    t.unneeded("--dataset-type", "the format is detected");
    if t.switch("--balance-data", false) {
        t.set("balance", true, "--balance-data");
        t.note(
            Differs,
            "--balance-data",
            "pytorch-ssd leaves out images of common classes; anybatch repeats images of rare classes",
        );
    }
    match value::items(&t.text("--datasets").unwrap_or("data".into()))[..] {
        [first, ref more @ ..] => {
            t.set_data(value::with_home(first), "--datasets");
            for folder in more {
                t.add_data(value::with_home(folder));
            }
            if !more.is_empty() {
                t.note(
                    Differs,
                    "--datasets",
                    "classes are matched by name, and every dataset's validation images are scored",
                );
            }
        }
        [] => t.refuse("--datasets", "name a folder"),
    }
    let has_list = |name: &str| {
        let list = Path::new(t.dataset().unwrap_or_default()).join(format!("ImageSets/Main/{name}.txt"));
        list.metadata().is_ok_and(|file| file.len() > 0)
    };
    if has_list("trainval") && (has_list("train") || has_list("val")) {
        let text = "pytorch-ssd trains on trainval.txt and validates on test.txt; anybatch does that only if \
                    train.txt and val.txt are absent, so here it uses train.txt and val.txt";
        t.note(Differs, "--datasets", text);
    }
}

fn network(t: &mut Translator<'_>) {
    t.only("--net", "mb1-ssd", "anybatch's SSD is the one on MobileNet v1");
    t.set("model", "ssd-mobilenet", "--net");
    t.unneeded("--mb2-width-mult", "mb1-ssd does not use it");
    t.copy("--resolution", 300.0, "imgsz");
    let (base, all_but_heads) = (t.switch("--freeze-base-net", false), t.switch("--freeze-net", false));
    if base {
        t.set("freeze", vec!["backbone"], "--freeze-base-net");
        t.unneeded("--freeze-net", "pytorch-ssd ignores it together with --freeze-base-net");
    } else if all_but_heads {
        t.set("freeze", vec!["backbone", "extras"], "--freeze-net");
    }
}

fn weights(t: &mut Translator<'_>) {
    let by_precedence = ["--resume", "--base-net", "--pretrained-ssd"];
    let given: Vec<_> = by_precedence.into_iter().filter_map(|name| Some((name, t.text(name)?))).collect();
    for (name, _) in given.iter().skip(1) {
        t.unneeded(name, &format!("pytorch-ssd ignores it together with {}", given[0].0));
    }
    let (name, file) = match given.into_iter().next() {
        Some(first) => first,
        None if t.has("--pretrained-ssd") => ("--pretrained-ssd", "none".into()),
        None => ("--pretrained-ssd", format!("models/{PUBLISHED}")),
    };
    let is_to_download = file.ends_with(PUBLISHED) && !Path::new(&file).exists();
    if is_to_download && t.has(name) {
        t.note(Translated, name, "there is no such file, so the pretrained weights are downloaded");
    } else if name == "--resume" {
        t.note(Translated, name, "as in pytorch-ssd, only weights are restored; `-- --resume` resumes a run");
    }
    t.set("weights", if is_to_download { "pretrained".into() } else { file }, name);
}

fn learning_rates(t: &mut Translator<'_>) {
    t.set("optimizer", "sgd", "--lr");
    t.set("warmup", "0step", "--lr");
    t.copy("--momentum", 0.9, "momentum");
    t.copy("--weight-decay", 5e-4, "weight_decay");
    let lr = t.copy("--lr", 0.01, "lr");
    let backbone_lr = t.number("--base-net-lr", 0.001);
    if lr > 0.0 {
        t.set("backbone_lr_factor", amount(backbone_lr / lr), "--base-net-lr");
    } else if lr == 0.0 && backbone_lr != 0.0 {
        t.refuse(
            "--lr",
            "the backbone's learning rate is set as a multiple of --lr; raise it, or set --base-net-lr to 0 too",
        );
    }
    t.only("--extra-layers-lr", &lr.to_string(), "the extra layers use the same learning rate as the heads");
}

fn schedule(t: &mut Translator<'_>) {
    let epochs = t.copy("--num-epochs", 30.0, "epochs");
    t.unneeded("--gamma", "pytorch-ssd ignores it and uses 0.1; to change the factor, add `-- --set lr_gamma=X`");
    if t.word("--scheduler", &["cosine", "multi-step"]) == "multi-step" {
        let milestones = t.counts("--milestones").unwrap_or(vec![80, 100]);
        t.set_milestones(&milestones, "ep", 0.1, "--milestones");
        return t.unneeded("--t-max", "the schedule is not a cosine");
    }
    t.unneeded("--milestones", "the schedule is a cosine");
    let period = t.number("--t-max", 100.0);
    let epochs = t.own.get("epochs").and_then(value::number).unwrap_or(epochs);
    t.set("lr_schedule", "cosine", "--scheduler");
    if t.own.get("steps").is_some() {
        t.set("lr_period", "100%", "--t-max");
        return t.note(Differs, "--t-max", "the cosine schedule lasts for the --steps after `--`");
    }
    if epochs > period {
        t.set("lr_period", "100%", "--t-max");
        let text = format!(
            "pytorch-ssd's cosine schedule rises again after {period} epochs; anybatch's decays over all {epochs} \
             epochs"
        );
        t.note(Differs, "--t-max", text);
    } else {
        t.set("lr_period", format!("{period}ep"), "--t-max");
    }
}

fn placement(t: &mut Translator<'_>) {
    let mut gpus = t.counts("--gpu-devices").unwrap_or_default();
    if t.switch("--use-cuda", true) {
        t.unneeded("--use-cuda", "a GPU is used if there is one");
    } else {
        gpus.clear();
        t.flag("devices", ["cpu"], "--use-cuda");
        t.unneeded("--gpu-devices", "--use-cuda is false");
    }
    if !gpus.is_empty() {
        t.flag("devices", &gpus, "--gpu-devices");
    }
    let batch = t.positive("--batch-size", 4);
    t.set_batch(batch, "--batch-size", gpus.len() as u32, "--gpu-devices");
    t.workers("--num-workers");
    if let Some(folder) = t.text("--checkpoint-folder") {
        t.out(folder.as_ref(), "--checkpoint-folder");
    }
    if let epochs @ 2.. = t.positive("--validation-epochs", 1) {
        t.flag("eval_every", [format!("{epochs}ep")], "--validation-epochs");
    }
    t.unneeded("--validation-mean-ap", "every evaluation gives AP");
    t.unneeded("--debug-steps --log-level", "metrics.jsonl has every step");
}
