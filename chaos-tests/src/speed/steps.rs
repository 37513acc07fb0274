//! What a plan's step costs late in a long run, against early in it.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use fabric_plan::{PlanId, VERSION};
use serde_json::json;
use tokio::time::sleep;

use super::Setting;
use super::lab::{LOADED, Lab, register};
use super::table::{self, Series, Target};

/// The early stretch begins here, and each stretch is this many steps long at least.
const EARLY: u64 = 100;
const STRETCH: u64 = 2000;
const LOOK_EVERY: Duration = Duration::from_millis(50);

struct Run<'a> {
    lab: &'a Lab,
    leader: usize,
    id: PlanId,
}

/// What a stretch of the run took.
struct Stretch {
    step_ms: f64,
    /// The member's processor time for one step.
    work_ms: f64,
    answer_bytes: f64,
}

impl Run<'_> {
    /// Waits until the plan has done so many steps. Gives how many it has, and the answer's size.
    async fn reach(&self, steps: u64) -> anyhow::Result<(u64, usize)> {
        let params = json!({"plan_id": self.id});
        loop {
            let plan = (self.lab.rpc(self.leader, "x-fabric.plans.get", &params)).await?;
            ensure!(
                plan["ended_at"].is_null(),
                "the plan ended: {}",
                plan["error"]
            );
            let done = plan["steps_done"]
                .as_u64()
                .context("it has no steps_done")?;
            if done >= steps {
                return Ok((done, plan.to_string().len()));
            }
            sleep(LOOK_EVERY).await;
        }
    }

    async fn stretch_from(&self, step: u64) -> anyhow::Result<Stretch> {
        let work = || -> anyhow::Result<Duration> {
            self.lab.members.iter().map(|it| it.processor_time()).sum()
        };
        let (first, _) = self.reach(step).await?;
        let (began, work_before) = (Instant::now(), work()?);
        let (last, answer_bytes) = self.reach(first + STRETCH).await?;
        let steps = (last - first) as f64;
        Ok(Stretch {
            step_ms: table::ms(began.elapsed()) / steps,
            work_ms: table::ms(work()? - work_before) / steps,
            answer_bytes: answer_bytes as f64,
        })
    }
}

/// One plan sweeps two registers on two benches. It has one member, because each further one would
/// only repeat that one's work, on the same cores and disk.
pub async fn run(setting: &Setting, late: u64) -> anyhow::Result<()> {
    let lab = Lab::start_with(&setting.binary, setting, 1, (LOADED, 1), Vec::new()).await?;
    let sweep = json!({"name": "level", "from": 0, "to": 1, "points": late});
    let point = [("set", 0, "${level}"), ("copy", 1, "${set.applied.value * 2}")]
        .map(|(name, bench, value)| json!({"name": name, "device": register(bench, 0), "write": {"value": value}}));
    let plan = json!({
        "version": VERSION, "name": "sweep", "revision": "1",
        "step": [{"name": "points", "run": "point", "for": sweep}],
        "routine": {"point": point},
    });
    let run = Run {
        lab: &lab,
        leader: lab.leader().await?,
        id: PlanId::generate(),
    };
    let session = lab.session("operator").await?;
    let params =
        json!({"session_id": session, "plan": plan, "command_id": run.id, "deadline_ms": 1});
    lab.rpc(run.leader, "mhs.composition.run", &params).await?;
    let (at_first, at_last) = (
        run.stretch_from(EARLY).await?,
        run.stretch_from(late).await?,
    );
    let compare = |what: &str, of: fn(&Stretch) -> f64| {
        let against = (&*format!("at step {EARLY}"), &Series::of(of(&at_first)));
        let measure = format!("{what}, at step {late}");
        table::ratio(
            &measure,
            &Series::of(of(&at_last)),
            against,
            Target::AtMost(1.5),
        );
    };
    compare("A plan's step, ms", |it| it.step_ms);
    compare("The member's processor time for a step, ms", |it| {
        it.work_ms
    });
    compare("The answer of `plans.get`, bytes", |it| it.answer_bytes);
    Ok(())
}
