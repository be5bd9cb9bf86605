//! A route, a firewall or a full link between the nodes loses the packets.
//!
//! Nothing confirms it, because whydns sees only the two ends. Queries that end on the backend's node
//! refute it.

use crate::weight::{Symptom, Weight};

pub fn weigh(symptom: &Symptom<'_>) -> Option<Weight> {
    if !symptom.is_lost() {
        return None;
    }
    Some(match symptom.loss {
        Some(loss) if loss.is_at_the_backend() => {
            Weight::RuledOut(format!("The network: the queries reached {}", loss.backend.host()))
        }
        Some(_) => Weight::Possible("A route, a firewall or a full link between the nodes".into()),
        None => Weight::Possible(
            "A route, a firewall or a full link on the way, or the server itself".into(),
        ),
    })
}
