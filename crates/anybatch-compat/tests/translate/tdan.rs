use anybatch_compat::NoteKind::Differs;

use crate::support::{assert_refused, run};

#[test]
fn the_rate_halves_every_200_epochs_at_any_length() {
    let published = run("tdan --batch-size 64 --train-set DIR");
    published.assert_keys("data='DIR' model='tdan' weights='none' batch=64 epochs=600 lr=0.0001 optimizer='adam'");
    published.assert_keys("lr_milestones=['200ep','400ep'] lr_gamma=0.5 weight_decay=1e-6");
    run("tdan -n 601").assert_keys("lr_milestones=['200ep','400ep','600ep']");
    run("tdan -n 30 -l 5e-5").assert_keys("lr_schedule='constant' lr=5e-5");
}

#[test]
fn eight_gpus_become_eight_groups() {
    let run = run("tdan -g 0,1,2,3,4,5,6,7 -cp runs --test-set Temple -v");
    run.assert_keys("batch=64 group=8");
    assert_eq!(["--devices", "--out"].map(|name| run.flag(name).unwrap()), ["0 1 2 3 4 5 6 7", "runs/TDAN/4x"]);
    run.assert_noted(Differs, "--test-set", "anybatch eval RUN Temple");
}

#[test]
fn fine_tuning_loses_the_decay_and_the_schedule() {
    let run = run("tdan -f -cp runs");
    run.assert_keys("weights='runs/TDAN/4x/model.pt' weight_decay=0.0 lr_schedule='constant'");
    assert_eq!(run.flag("--out"), None);
}

#[test]
fn other_networks_and_scales_are_refused() {
    assert_refused("tdan -m SISR -s 2 -g first", &["-m SISR: ", "-s 2: ", "-g first: "]);
}
