//! What a cause is asked, and what it can answer.

use jiff::Timestamp;
use whydns_core::{
    history::NodeState,
    observe::{
        Excuse, Impact, Observation,
        rules::{
            Kind, Severity, Signal, dropped_on_node::DroppedOnNode,
            misconfiguration::Misconfiguration,
        },
    },
};

use super::{
    loss::Loss,
    reader::Reader,
    survey::{NodeView, Survey},
};
use crate::model::{Clients, Stage, WeighedCause};

/// An observation that is to be explained, with all that a cause may look at.
pub struct Symptom<'a> {
    pub observation: &'a Observation,
    pub impact: &'a Impact,
    /// Where its lost queries ended, if the backend's agent could tell.
    pub loss: Option<Loss<'a>>,
    /// The next step that holds if no cause knows a better one.
    pub usual_step: &'a str,
    pub reader: &'a Reader<'a>,
}

impl Symptom<'_> {
    pub fn signal(&self) -> &Signal {
        &self.observation.signal
    }

    /// Whether today's configuration can explain it. That says nothing about a symptom that is over, and
    /// need not explain one that is no fault of anyone's.
    pub fn is_current(&self) -> bool {
        self.observation.is_open()
            && self.reader.question.is_about_now()
            && matches!(self.impact.hints.excuse, None | Some(Excuse::DeadDomain))
    }

    /// Whether it is what the cause with this `code` has detected.
    pub fn is_detected_by(&self, code: &str) -> bool {
        matches!(self.signal(), Signal::Misconfiguration(it) if it.code == code)
    }

    /// The settings of its node.
    pub fn node_state(&self) -> Option<&NodeState> {
        self.reader
            .report_at_hand(self.impact.node.as_deref().unwrap_or_default(), Clients::All)?
            .report
            .state
            .as_ref()
    }

    /// The drop that ended the queries, on the client's node or on the backend's.
    pub fn drop(&self) -> Option<&DroppedOnNode> {
        let counterpart = self.loss.and_then(|loss| loss.counterpart);
        match &counterpart.unwrap_or(self.observation).signal {
            Signal::DroppedOnNode(drop) => Some(drop),
            _ => None,
        }
    }

    /// Whether the queries left their node, and nothing at all came back.
    pub fn is_lost(&self) -> bool {
        match self.signal() {
            Signal::LostInNetwork(signal) => signal.is_plain_silence(),
            signal => signal.kind() == Kind::PathBlocked,
        }
    }

    /// Whether they were lost between the nodes, as far as anything shows.
    pub fn is_lost_on_the_way(&self) -> bool {
        self.is_lost() && !self.loss.is_some_and(|loss| loss.is_at_the_backend())
    }
}

/// What the evidence says of one cause for one symptom.
pub enum Weight {
    /// Something confirms the cause, and nothing refutes it.
    Confirmed(Confirmation),
    /// Something points to it. The likeliest such cause is named in the message, and gives the next step.
    Likely {
        message: String,
        next_step: String,
    },
    /// Nothing confirms or refutes it.
    Possible(String),
    RuledOut(String),
}

pub struct Confirmation {
    /// It is `None` if the cause lies at the stage where the symptom was seen.
    pub stage: Option<Stage>,
    /// What is at fault, such as a policy's name. All the symptoms for which one cause gives the same
    /// object become one finding.
    pub object: Option<String>,
    pub message: String,
    pub next_step: String,
}

impl Weight {
    pub fn confirmed(
        stage: Stage,
        object: impl Into<String>,
        message: impl Into<String>,
        next_step: impl Into<String>,
    ) -> Self {
        Self::Confirmed(Confirmation {
            stage: Some(stage),
            object: Some(object.into()),
            message: message.into(),
            next_step: next_step.into(),
        })
    }

    /// A confirmation that holds for this one symptom, and joins it to no other.
    pub fn confirmed_alone(message: impl Into<String>, next_step: impl Into<String>) -> Self {
        Self::Confirmed(Confirmation {
            stage: None,
            object: None,
            message: message.into(),
            next_step: next_step.into(),
        })
    }

    pub fn likely(message: impl Into<String>, next_step: impl Into<String>) -> Self {
        Self::Likely { message: message.into(), next_step: next_step.into() }
    }
}

/// What all the causes have said, sorted by what they said. Each list is in the order of the causes.
#[derive(Default)]
pub struct Weighing {
    pub confirmed: Vec<(&'static str, Confirmation)>,
    /// Each has its next step.
    pub likely: Vec<(WeighedCause, String)>,
    pub possible: Vec<WeighedCause>,
    pub ruled_out: Vec<WeighedCause>,
}

impl FromIterator<(&'static str, Weight)> for Weighing {
    fn from_iter<T: IntoIterator<Item = (&'static str, Weight)>>(weights: T) -> Self {
        let mut all = Self::default();
        for (code, weight) in weights {
            match weight {
                Weight::Confirmed(confirmation) => all.confirmed.push((code, confirmation)),
                Weight::Likely { message, next_step } => {
                    all.likely.push((WeighedCause::new(code, message), next_step))
                }
                Weight::Possible(message) => all.possible.push(WeighedCause::new(code, message)),
                Weight::RuledOut(message) => all.ruled_out.push(WeighedCause::new(code, message)),
            }
        }
        all
    }
}

/// The observation of a wrong setting that the cause with this `code` has detected. `view` is the node
/// that has the setting, unless that is the whole cluster's.
pub fn detected(
    code: &'static str,
    severity: Severity,
    view: Option<&NodeView<'_>>,
    reader: &Reader<'_>,
) -> Observation {
    let impact = Impact {
        node: view.filter(|view| !view.node.is_empty()).map(|view| view.node.into()),
        ..Impact::default()
    };
    let signal = Misconfiguration { code: code.into() };
    // Nothing tells since when the setting has been wrong, so the ID does not depend on the time.
    let mut observation = Observation::open(Timestamp::UNIX_EPOCH, signal.into(), severity, impact);
    observation.time = reader.question.window.asked_at;
    observation.impact.since = observation.time;
    observation
}

/// Such an observation, as a fault, for each node whose settings have the flaw.
pub fn detected_on_nodes(
    code: &'static str,
    survey: &Survey<'_>,
    reader: &Reader<'_>,
    has_flaw: fn(&NodeState) -> bool,
) -> Vec<Observation> {
    let views =
        survey.whole_nodes.iter().filter(|view| view.report.state.as_ref().is_some_and(has_flaw));
    views.map(|view| detected(code, Severity::Fault, Some(view), reader)).collect()
}
