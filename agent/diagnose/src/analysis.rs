//! Weighs every cause for one observation.

use std::time::Duration;

use whydns_core::{
    correlate::Direction,
    facts::BackendRef,
    observe::{
        DropSource, Impact, Observation, Unavailability,
        rules::{
            Confidence, Details, Kind, Signal,
            slow_resolver::{Bottleneck, SlowResolver},
        },
    },
    phrases::{count, latency, quoted, title},
    versions::Word,
};

use super::{
    causes,
    loss::Loss,
    reader::Reader,
    signals::{Words, describer_of},
    survey::NodeView,
    weight::{Symptom, Weighing},
};
use crate::{
    model::{Clients, LossCause, Stage, UNKNOWN_CAUSE, WeighedCause},
    signals::{Circumstances, detour_sentence, split_sentence},
};

/// All that the evidence says about one observation.
#[derive(Clone)]
pub struct Analysis {
    /// These four are the observation's own, unless the backend's node knows better.
    pub kind: Word<Kind>,
    pub reason: Option<String>,
    pub confidence: Confidence,
    pub details: Details,
    pub loss: Option<LossCause>,
    /// The ID of the backend's node's observation of the same queries.
    pub counterpart: Option<String>,
    pub stage: Option<Stage>,
    /// What was seen, and then what confirms the cause.
    pub facts: Vec<String>,
    pub root_cause: Option<String>,
    /// The code of a confirmed cause, and the object that it finds at fault.
    pub culprit: Option<(&'static str, String)>,
    /// The likeliest cause, if none is confirmed and something points to one.
    pub guess: Option<String>,
    pub candidates: Vec<WeighedCause>,
    pub ruled_out: Vec<WeighedCause>,
    pub next_step: String,
}

impl Analysis {
    pub fn of<'a>(
        observation: &'a Observation,
        view: Option<&NodeView<'a>>,
        reader: &Reader<'a>,
    ) -> Self {
        let loss = view.and_then(|view| Loss::locate(observation, view, reader));
        let mut analysis = Self::as_seen(observation);
        if let Some(loss) = loss {
            analysis.add_loss(&loss, &observation.impact);
        }
        if let Some(p99) = quick_at_home(observation, reader) {
            analysis.blame_the_network(p99, &observation.impact);
        }
        let usual_step = analysis.next_step.clone();
        let symptom = Symptom {
            observation,
            impact: &observation.impact,
            loss,
            usual_step: &usual_step,
            reader,
        };
        analysis.add_weights(causes::weigh_all(&symptom));
        analysis
    }

    /// What the observation says by itself.
    fn as_seen(observation: &Observation) -> Self {
        let Observation { signal, impact, .. } = observation;
        let describer = describer_of(signal);
        let Words { seen, mut guess, next_step } = describer.describe(impact);
        let is_cause = describer.is_cause() && guess.is_none();
        let mut facts = vec![seen];
        if let Some(split) = &impact.split {
            facts.push(split_sentence(split));
            // A guess was made without the split, so it stands only if the split agrees with it.
            if !split.is_by_source() {
                guess = None;
            }
        }
        facts.extend(impact.detour.as_ref().map(|detour| detour_sentence(detour, impact.node())));
        facts.retain(|fact| !fact.is_empty());
        Self {
            kind: signal.kind(),
            reason: signal.reason().map(Into::into),
            confidence: signal.confidence(),
            details: signal.details(),
            loss: None,
            counterpart: None,
            stage: describer.stage(impact),
            facts,
            root_cause: is_cause.then(|| observation.title()),
            culprit: None,
            guess: guess.map(Into::into),
            candidates: Vec::new(),
            ruled_out: Vec::new(),
            next_step,
        }
    }

    fn add_loss(&mut self, loss: &Loss<'_>, impact: &Impact) {
        let Loss { backend, lost, explained, .. } = *loss;
        let server = backend.host();
        let mut queries = format!("the last {} that {} lost", count(lost, "query"), impact.node());
        let mut acquittal = "The network is not at fault";
        if explained < lost {
            queries = format!("{explained} of {queries}");
            acquittal = "Most of the loss is not the network's";
        }
        if self.kind == Kind::PathBlocked {
            self.confidence = Confidence::Corroborated;
        }
        self.loss = Some(loss.cause);
        self.details.direction = Some(Direction::Query);
        match loss.cause {
            LossCause::PathBlocked => {
                self.facts.push(format!("Of {queries}, the agent on {server} saw none arrive"));
                self.next_step = format!(
                    "Look at the routes from {} to {server}, and at any firewall between them",
                    impact.node()
                );
            }
            LossCause::ReturnPathBlocked => {
                self.details.direction = Some(Direction::Reply);
                self.facts[0] = format!(
                    "The replies are lost on their way back: the agent on {server} saw {backend} answer {queries}"
                );
                self.next_step = format!(
                    "Look at the path back from {server}: its routes, any firewall on them, and its interface's drop and allowance counters"
                );
            }
            LossCause::DroppedOnBackendNode => {
                self.reclassify(Kind::DroppedOnNode, DropSource::Other.into(), Stage::Node);
                self.facts = vec![format!(
                    "{acquittal}: {queries} reached {server}, whose kernel dropped them or their replies"
                )];
                self.next_step = format!(
                    "Run `whydns trace --node {} --failures` to see what drops them",
                    quoted(&server)
                );
            }
            LossCause::SilentResolver => {
                self.reclassify(
                    Kind::ResolverUnavailable,
                    Unavailability::Silent.into(),
                    Stage::Resolver,
                );
                self.details.direction = None;
                self.facts = vec![format!(
                    "{acquittal}: {queries} reached {backend} on {server}, which never answered"
                )];
                self.next_step = "Read that resolver's log: it is stuck, or waiting for an upstream that does not answer".into();
            }
        }
        if let Some(counterpart) = loss.counterpart {
            let theirs = Self::as_seen(counterpart);
            self.counterpart = Some(counterpart.id.clone());
            self.details = Details { loss_rate: self.details.loss_rate, ..theirs.details };
            self.reason = theirs.reason;
            self.stage = theirs.stage;
            self.root_cause = theirs.root_cause;
            self.next_step = theirs.next_step;
        }
    }

    /// Turns loss in the network into what the backend's node observed in its place.
    fn reclassify(&mut self, kind: Kind, reason: &str, stage: Stage) {
        self.kind = kind.into();
        self.reason = Some(reason.into());
        self.details.scope = None;
        self.confidence = Confidence::Observed;
        self.stage = Some(stage);
    }

    /// Takes in that a slow backend's replies took only `p99` on its own node.
    fn blame_the_network(&mut self, p99: Duration, impact: &Impact) {
        let server = impact.backend.as_ref().map(BackendRef::host).unwrap_or_default();
        self.facts.push(format!(
            "On {server}, 99% of its replies took no more than {}, so the time goes to the network",
            latency(p99)
        ));
        self.next_step = format!(
            "Look for a full link or queue on the way to {server}: `tc -s qdisc` at both ends"
        );
        self.reason = Some(<&str>::from(Bottleneck::Network).into());
        self.stage = Some(Stage::Network);
    }

    /// The first cause that is confirmed is the root cause. Without one, the first that is likely is
    /// the guess.
    fn add_weights(&mut self, weighing: Weighing) {
        let Weighing { confirmed: confirmations, likely, possible, ruled_out } = weighing;
        self.candidates = possible;
        self.ruled_out = ruled_out;

        // The deeper cause is listed first, but reads better after the one that it led to.
        self.facts.extend(
            confirmations
                .iter()
                .rev()
                .map(|(_, it)| it.message.clone())
                .filter(|it| !it.is_empty()),
        );
        if let Some((code, confirmation)) = confirmations.into_iter().next() {
            self.root_cause = Some(code.into());
            self.culprit = confirmation.object.map(|object| (code, object));
            self.stage = confirmation.stage.or(self.stage);
            self.next_step = confirmation.next_step;
            self.confidence = self.confidence.max(Confidence::Confirmed);
        }
        if self.root_cause.is_some() {
            self.guess = None;
            self.candidates.clear();
            return;
        }

        let own_guess = self
            .guess
            .clone()
            .map(|guess| WeighedCause::new(&title(&self.kind, self.reason.as_deref()), guess));
        if let Some((first, next_step)) = likely.first() {
            self.guess = Some(first.message.clone());
            self.next_step.clone_from(next_step);
        }
        self.candidates.splice(..0, likely.into_iter().map(|(cause, _)| cause).chain(own_guess));
        match self.candidates.first_mut() {
            Some(first) => first.is_likeliest = self.guess.is_some(),
            None => self
                .candidates
                .push(WeighedCause::new(UNKNOWN_CAUSE, "Something that whydns has not read")),
        }
    }
}

/// The 99th percentile of a slow backend's replies on its own node, if they were quick there.
fn quick_at_home(observation: &Observation, reader: &Reader<'_>) -> Option<Duration> {
    let Signal::SlowResolver(slow @ SlowResolver { bottleneck: None, .. }) = &observation.signal
    else {
        return None;
    };
    let impact = &observation.impact;
    let backend = impact.backend.as_ref()?;
    let report = &reader.report_at_hand(backend.node.as_deref()?, Clients::All)?.report;
    let served = report
        .served
        .iter()
        .find(|row| row.backend.as_ref().is_some_and(|it| it.ip == backend.ip))?;
    let latencies = &served.latencies;
    // Its node must have watched all the while, and must have timed hardly any reply as that slow.
    let saw_them = report.covers_from <= impact.since && latencies.count() >= impact.queries;
    if !saw_them || latencies.count_from(slow.mean_latency / 2) * 10 >= impact.queries {
        return None;
    }
    latencies.quantile(0.99)
}
