//! The trait behind which each cause watches the stream of judged queries.

use std::time::Duration;

use super::{
    case::{Asker, Case},
    causes::Cause,
    contrast::{Comparison, Contrast},
    degree::{FailureShare, Failures, Gravity},
    evidence::Blamed,
    excuse::Excuse,
    lookups::Lookup,
    paths::PathTable,
    traffic::{Population, Traffic},
    triage::LOSS_GRACE,
    verdict::{Judged, Outcome},
};
use crate::{
    facts::{BackendRef, Facts},
    time::Time,
    wire::packet::Endpoint,
};

/// A rule picks out the queries that point to its cause, and says what they prove.
///
/// The value that implements this holds whatever the rule must remember between queries. Counting,
/// the limits on size, and opening and resolving findings are done for it by its
/// [`Casebook`](super::casebook::Casebook).
pub trait Rule: Default + Sized {
    /// The reasons that the rule tells apart, or `()` if it has none.
    type Reason: Copy + Ord;
    /// Whatever else, besides the reason and the server, keeps two of its cases apart.
    type Detail: Clone + Ord;

    /// Whether there is no end to the values of `Detail`. If so, clues are ignored once the rule
    /// has its share of cases.
    const DETAIL_IS_UNBOUNDED: bool = false;

    /// Whether the cause can be mended for one client and remain for another. If so, one client's
    /// recovery does not end the case.
    const EACH_CLIENT_MUST_RECOVER: bool = false;

    /// How its queries are compared with those that succeed, if they are.
    const COMPARISON: Option<Comparison> = None;

    /// Whether a route or NAT that sent its queries astray could be what is behind its cause.
    const FOLLOWS_DETOURS: bool = true;

    /// Says how failures for this reason become a fault.
    fn gravity(_reason: Self::Reason, _detail: &Self::Detail) -> Gravity {
        Gravity::Certain
    }

    /// Looks at a query whose verdict is a failure.
    fn observe_failure(&mut self, _judged: &Judged<'_>, _scene: &Scene<'_>) -> Option<Clue<Self>> {
        None
    }

    /// Looks at a query that is `ok` or `unanswered`. That is nearly every query, so it must be quick.
    fn observe_other(&mut self, _judged: &Judged<'_>, _scene: &Scene<'_>) -> Option<Clue<Self>> {
        None
    }

    /// Looks at a query whose good reply came after the timeout, `latency` after it was sent.
    fn observe_late(&mut self, _judged: &Judged<'_>, _latency: Duration) -> Option<Clue<Self>> {
        None
    }

    /// Whether the clues for this reason come from [`Self::observe_lookup`]. Such a case is cured
    /// when its latest name resolves for one of its clients and gives no clue.
    fn watches_lookups(_reason: Self::Reason) -> bool {
        false
    }

    /// Looks at a lookup that has ended. A clue counts the queries for the name that decided it.
    fn observe_lookup(&mut self, _lookup: &Lookup<'_>, _scene: &Scene<'_>) -> Option<Clue<Self>> {
        None
    }

    /// Looks for its cause in the facts alone, and says since when it has been there. The rule must
    /// then say in [`Self::overrule`] for how long the case holds.
    fn observe_facts(&mut self, _scene: &Scene<'_>) -> Option<(Clue<Self>, Time)> {
        None
    }

    /// Forgets what has grown too old. It is called every few seconds.
    fn expire(&mut self, _now: Time, _facts: &Facts) {}

    /// Whether the case has enough evidence to become a finding.
    fn is_proven(_brief: &Brief<'_, Self>) -> bool {
        true
    }

    /// Whether a proven case is no fault, because it may yet turn out to be harmless or is one
    /// application's own mistake.
    fn is_only_a_notice(_brief: &Brief<'_, Self>) -> bool {
        false
    }

    /// Whether time alone may yet prove the case, or make a fault of it. Until that is known, the
    /// evidence about its queries is not complete.
    fn is_ripening(brief: &Brief<'_, Self>) -> bool {
        Outcome::SILENCES.contains(&brief.case.example.outcome) && !brief.silence_has_settled()
    }

    /// Whether the case is about lookups that an error has ended, so that it explains such errors.
    fn stops_at_an_error(_detail: &Self::Detail) -> bool {
        false
    }

    /// When the trouble began, if the case may have counted unrelated queries before that.
    fn began(_brief: &Brief<'_, Self>) -> Option<Time> {
        None
    }

    /// Says where the case stands, for a rule that knows more than the case's own counts show.
    fn overrule(_brief: &mut Brief<'_, Self>) -> Option<Standing> {
        None
    }

    /// Whether `judged`, which ended in another way, is the same traffic as the case's. Only such
    /// traffic can show that the fault has gone.
    fn is_same_traffic(brief: &Brief<'_, Self>, judged: &Judged<'_>) -> bool {
        brief.is_answer_on_same_path(judged)
    }

    /// Whether the finding is about this one of the case's clients.
    fn involves(_brief: &Brief<'_, Self>, _asker: Asker) -> bool {
        true
    }

    /// Turns a proven case into the evidence for its finding.
    fn conclude(brief: &Brief<'_, Self>) -> Cause;
}

/// A rule's statement that a query belongs to a case. Clues that agree in their reason, server and
/// detail belong to the same case.
pub struct Clue<R: Rule> {
    pub reason: R::Reason,
    /// The nameserver or backend that is at fault, unless that is beside the point.
    pub server: Option<Endpoint>,
    pub detail: R::Detail,
    /// A quantity of the rule's choosing, which the case adds up.
    pub amount: u64,
}

impl<R: Rule<Detail = ()>> Clue<R> {
    /// The usual clue, which blames one server for one reason.
    pub fn against(server: Endpoint, reason: R::Reason) -> Self {
        Self { reason, server: Some(server), detail: (), amount: 0 }
    }
}

/// Where a case stands.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Standing {
    /// It needs more evidence before it is published.
    Unproven,
    /// It is an open finding.
    Holds,
    /// It is forgotten, and its finding is resolved if it had one.
    Over,
}

/// What every rule may know at one moment.
pub struct Scene<'a> {
    pub now: Time,
    pub facts: &'a Facts,
    pub paths: &'a mut PathTable,
    pub traffic: &'a Traffic,
    pub contrast: &'a Contrast,
    /// The excuse of the query that is being looked at, if it has one.
    pub excuse: Option<Excuse>,
    /// How many cases all the rules have together.
    pub case_count: &'a mut usize,
}

/// One case, with all that its rule may need to know about it.
pub struct Brief<'a, R: Rule> {
    pub reason: R::Reason,
    /// The server that the case blames. It is `None` if the clues named none, or too many.
    pub server: Option<Endpoint>,
    pub detail: &'a R::Detail,
    pub excuse: Option<Excuse>,
    pub case: &'a Case,
    /// Whether the case is an open finding already.
    pub is_published: bool,
    /// The failures for its reason, if those are a matter of degree.
    pub failures: Option<&'a Failures>,
    pub now: Time,
    pub facts: &'a Facts,
    pub paths: &'a mut PathTable,
    pub traffic: &'a Traffic,
    pub contrast: &'a Contrast,
}

impl<R: Rule> Brief<'_, R> {
    /// The failures that the case's reason has dealt to a population, beside all its queries.
    pub fn share_of(&self, population: Population) -> Option<FailureShare<'_>> {
        self.failures?.among(population, self.traffic)
    }

    /// The same for the path that the case's latest query took.
    pub fn share_of_path(&self) -> Option<FailureShare<'_>> {
        self.share_of(Population::Path(self.case.example.path()))
    }

    /// Whether a silence has lasted long enough for a late reply or a block to have explained it.
    pub fn silence_has_settled(&self) -> bool {
        let timeout = self.facts.settings.timeout;
        let timed_out = self.case.since + timeout;
        // While late replies keep coming the others may yet get theirs, but not for ever.
        self.now >= self.case.retracted.clamp(timed_out, timed_out + timeout) + LOSS_GRACE
    }

    /// The server that the case blames, with its names.
    pub fn blamed(&self) -> Blamed {
        match self.server {
            Some(server) => Blamed::One(BackendRef::new(server, self.facts)),
            None => Blamed::Many { example: self.case.example.destination().ip },
        }
    }

    /// Where the case's latest query was last sent to, with its names.
    pub fn destination(&self) -> BackendRef {
        BackendRef::new(self.case.example.destination(), self.facts)
    }

    /// Whether the blamed server has left the DNS Service, so that it will never answer again.
    pub fn server_was_replaced(&self) -> bool {
        self.server.is_some_and(|server| self.facts.cluster.former(server.ip).is_some())
    }

    /// Whether `judged` got a reply from the case's backend, or from its Service if that backend
    /// was replaced.
    pub fn is_answer_on_same_path(&self, judged: &Judged<'_>) -> bool {
        let is_by_successor =
            || self.case.has_same_nameserver(judged) && self.server_was_replaced();
        judged.journey.reply.is_some() && (self.case.has_same_backend(judged) || is_by_successor())
    }

    /// Whether `judged` is one of the case's clients asking the case's nameserver again.
    pub fn is_same_client_and_nameserver(&self, judged: &Judged<'_>) -> bool {
        self.case.has_same_nameserver(judged) && self.case.has_same_client(judged, self.facts)
    }
}
