//! Shows a run on stderr: a bar on a terminal, and plain lines in a log.

use std::io::{self, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anybatch_memory::Bytes;
use anybatch_run::{Event, FrameScores, Observer, Scores, StepRow, Worker, duration};
use indicatif::{ProgressBar, ProgressStyle};

/// In a log, a step is reported at most this often, apart from the first and the last.
const LOG_EVERY: Duration = Duration::from_secs(20);
/// The weight of the newest step in the smoothed speed and loss.
const SMOOTHING: f64 = 0.2;

pub(crate) struct Console {
    bar: ProgressBar,
    run: Mutex<Option<Run>>,
    /// When a pass that is not training began, or was last reported in a log.
    pass_logged: Mutex<Option<Instant>>,
    worker: Worker,
}

struct Run {
    /// Steps done before a resume.
    done: u64,
    steps: u64,
    epochs: u64,
    budget: u64,
    started: Instant,
    logged: Option<Instant>,
    /// Smoothed: seconds a step, and the loss.
    recent: Option<(f64, f64)>,
}

pub(crate) fn score(value: Option<f64>) -> String {
    value.map_or("  n/a".into(), |value| format!("{value:.3}"))
}

fn headline(scores: &Scores) -> String {
    let scores = match scores {
        Scores::Objects(scores) => scores,
        Scores::Frames(FrameScores { psnr, ssim, bicubic_psnr, bicubic_ssim }) => {
            return format!("PSNR {psnr:.2}  SSIM {ssim:.3}  (bicubic {bicubic_psnr:.2}, {bicubic_ssim:.3})");
        }
    };
    let pair = |stats: [Option<f64>; 12]| format!("AP {}  AP50 {}", score(stats[0]), score(stats[1]));
    let masks = scores.masks.as_ref().map(|masks| format!("  mask {}", pair(masks.stats)));
    pair(scores.boxes.stats) + &masks.unwrap_or_default()
}

impl Run {
    fn status(&mut self, row: &StepRow) -> String {
        let smooth = |old: f64, new: f64| if new.is_finite() { old + (new - old) * SMOOTHING } else { old };
        let now = (row.step_seconds + row.data_wait_seconds, row.loss);
        let (seconds, loss) = self.recent.map_or(now, |(seconds, loss)| (smooth(seconds, now.0), smooth(loss, now.1)));
        self.recent = Some((seconds, loss));
        // The whole run's pace, since it includes evaluation.
        let left =
            self.started.elapsed().as_secs_f64() / (row.step - self.done) as f64 * (self.steps - row.step) as f64;
        let speed = row.images as f64 / seconds;
        format!(
            "loss {loss:.3}  {speed:.*} img/s  {} of {}  {} left",
            if speed < 10.0 { 2 } else { 0 },
            Bytes(row.peak_bytes),
            Bytes(self.budget),
            duration(left)
        )
    }
}

impl Console {
    pub(crate) fn new(worker: &Worker) -> Self {
        let bar = if worker.leads() { ProgressBar::new(0) } else { ProgressBar::hidden() };
        Self { bar, run: Mutex::new(None), pass_logged: Mutex::new(None), worker: worker.clone() }
    }

    fn line(&self, text: &str) {
        self.bar.suspend(|| writeln!(io::stderr(), "{text}").ok());
    }

    fn draw(&self, prefix: String, done: u64, total: u64) {
        let style = ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len}  {msg}").expect("a valid template");
        self.bar.set_style(style);
        self.bar.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
        self.bar.set_prefix(prefix);
    }

    /// A log has no bar, so there a long download or prediction gets a line now and then.
    fn log_pass(&self, task: &str, done: usize, total: usize) {
        let mut logged = self.pass_logged.lock().expect("nothing panics while showing an event");
        if done == total {
            *logged = None;
        } else if logged.get_or_insert_with(Instant::now).elapsed() >= LOG_EVERY {
            self.line(&format!("{task} {done}/{total}"));
            *logged = Some(Instant::now());
        }
    }

    fn stepped(&self, run: &mut Run, row: &StepRow) {
        let (epoch, status) = (format!("epoch {}/{}", row.epoch, run.epochs), run.status(row));
        if !self.bar.is_hidden() {
            self.draw(epoch, row.step, run.steps);
            self.bar.set_message(status);
        } else if row.step == run.steps || run.logged.is_none_or(|logged| logged.elapsed() >= LOG_EVERY) {
            self.line(&format!("{epoch}  step {}/{}  {status}", row.step, run.steps));
            run.logged = Some(Instant::now());
        }
    }
}

impl Observer for Console {
    fn on(&self, event: Event<'_>) {
        let mut run = self.run.lock().expect("nothing panics while showing an event");
        match (event, run.as_mut()) {
            (Event::Trouble(text), _) if self.worker.ranks > 1 => {
                self.line(&format!("warning: worker {}: {text}", self.worker.rank));
            }
            _ if !self.worker.leads() => {}
            (Event::Fact(heading, text), _) => self.line(&format!("{heading:<8} {text}")),
            (Event::Warning(text) | Event::Trouble(text), _) => {
                self.line(&format!("warning: {}", text.trim_start_matches("warning: ")));
            }
            (Event::Progress { task, done, total }, None) if self.bar.is_hidden() => self.log_pass(task, done, total),
            (Event::Progress { done, total, .. }, None) if done == total => {
                self.bar.set_style(ProgressStyle::with_template("").expect("a valid template"));
                self.bar.force_draw();
            }
            (Event::Progress { task, done, total }, _) => self.draw(task.to_owned(), done as u64, total as u64),
            (Event::Started { done, steps, epochs, budget }, _) => {
                *run = Some(Run { done, steps, epochs, budget, started: Instant::now(), logged: None, recent: None });
                self.draw(format!("epoch 1/{epochs}"), done, steps);
            }
            (Event::Stepped(row), Some(run)) => self.stepped(run, row),
            (Event::Evaluated { row, is_best }, Some(run)) => self.line(&format!(
                "epoch {}/{}  loss {:.3}  {}{}",
                row.epoch,
                run.epochs,
                run.recent.map_or(f64::NAN, |(_, loss)| loss),
                headline(&row.eval),
                if is_best { "  best" } else { "" }
            )),
            (Event::Stepped(_) | Event::Evaluated { .. }, None) => {}
        }
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
