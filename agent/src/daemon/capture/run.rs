//! Runs the capture thread's loop, which drains the ring, follows links and does periodic chores.

use std::{os::fd::AsFd, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use jiff::Timestamp;
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    time::{ClockId, clock_gettime},
};
use tokio::sync::oneshot;
use whydns_core::{
    correlate::LINGER,
    counts::LossStage,
    engine::Engine,
    facts::{Contact, Facts, NodeFacts, probes::ProbeId},
    time::{Calendar, Time},
    wire::printable,
};

use super::{
    blind,
    control::{self, Inbox, Running},
    interfaces::Interfaces,
    memory,
    netlink::Netlink,
    pace::Pace,
    programs::Programs,
    recorder::Recorder,
    remove_leftovers,
    ring::{Drained, Ring, RingEvent},
    routes::KernelRoutes,
    sends,
    spill::Standby,
    throttle::Throttle,
};
use crate::{
    api::{recording::Input, subscriber::Subscriber},
    daemon::{
        hub::Hub,
        node::{counters::Counters, resolv},
        options::CaptureOptions,
    },
};

/// The most events that one pass reads, so that a flood leaves time for everything else. It is more than
/// a backlog of the shortest packets, which take 128 bytes each.
const PASS: usize = whydns_common::BACKLOG_BYTES as usize / 100;
/// Time advances after this many events. New queries then take the memory of those that have just
/// ended, which is still in the processor's cache.
const BATCH: usize = 128;
/// How far an event's timestamp can precede its appearance in the ring.
const SLACK: Duration = Duration::from_millis(2);
/// How often the periodic chores are done. No pause is longer, and a timeout's finding is due in a second.
const CHORES: Duration = Duration::from_millis(900);
/// The least time between two checks of every pod's hooks.
const FULL_AUDIT: Duration = Duration::from_secs(10);
/// How often free memory is given back.
const TRIM: Duration = Duration::from_secs(10);
/// How often the environment is looked at again.
const RECOGNITION: Duration = Duration::from_secs(120);

/// Reads the clock with which the kernel programs stamp events.
pub fn now() -> Time {
    Time(0) + clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default()
}

/// What in the kernel ends a pause early.
enum Waker {
    Event,
    Bell,
    Nothing,
}

/// All the state of a live capture. Only the capture thread touches it.
pub struct Capture {
    pub engine: Engine,
    pub hub: Hub,
    recorder: Option<Recorder>,
    /// It comes before `interfaces`, so that nothing is spilled while the hooks are taken off.
    standby: Option<Standby>,
    pub(super) interfaces: Interfaces,
    ring: Ring,
    /// The socket on which netlink announces changes.
    watcher: Netlink,
    pub(super) counters: Counters,
    /// When every hook was in place. Earlier events are ignored.
    started: Time,
    /// When events were last lost, and when a hook was last found removed.
    last_loss: Option<Time>,
    last_displaced: Option<Time>,
    pace: Pace,
    chores: Throttle,
    /// Limits the checks of every pod's hooks.
    full_audit: Throttle,
    /// Limits how often free memory is given back.
    trims: Throttle,
    recognitions: Throttle,
    /// Limits the searches for the namespaces of starting pods.
    pub(super) searches: Throttle,
    /// Limits the reads of conntrack's counters that drops call for.
    pub(super) conntrack: Throttle,
    /// Limits the reads of sysctls that drops call for.
    pub(super) sysctls: Throttle,
    /// Whether the DNS Service's target ports are captured too.
    pub(super) follows_ports: bool,
    stopping: bool,
}

impl Capture {
    /// Attaches everything, runs `prepare`, and then captures until stopped.
    pub fn start(options: &CaptureOptions, prepare: impl FnOnce(&mut Self)) -> Result<Running> {
        let mut capture = Self::new(options)?;
        prepare(&mut capture);
        let (control, inbox) = control::channel()?;
        let (end, ended) = oneshot::channel();
        std::thread::Builder::new().name("capture".into()).spawn(move || {
            let result = capture.run(&inbox);
            let time = now();
            capture.record(|| Input::Stop(time));
            capture.engine.stop(time, &mut capture.hub);
            let finished = capture.hub.finish();
            drop(capture);
            let _ = end.send(result.and(finished));
        })?;
        Ok(Running { control, ended })
    }

    fn new(options: &CaptureOptions) -> Result<Self> {
        let (mut programs, ring, places) = Programs::load(&options.disabled())?;
        if let removed @ 1.. = remove_leftovers(true)? {
            tracing::info!("removed {removed} TC filters that an earlier whydns left behind");
        }
        let settings = options.settings();
        programs.set_dns_ports(&settings.ports)?;
        let name: Arc<str> = match &options.node_name {
            Some(name) => name.as_str().into(),
            None => printable(&nix::unistd::gethostname()?.to_string_lossy()).into(),
        };
        let recorder =
            options.record.as_ref().map(|path| Recorder::create(path, &name)).transpose()?;
        let routing = match &recorder {
            Some(recorder) => recorder.routes(Arc::new(KernelRoutes)),
            None => Arc::new(KernelRoutes),
        };
        let node = NodeFacts {
            name: Some(name),
            sees_drops: programs.sees_drops,
            routing: Some(routing),
            ..NodeFacts::default()
        };
        let mut facts = Facts { settings, node, ..Facts::default() };
        if options.node_name.is_some() {
            facts.cluster.contact = Contact::Starting;
        }

        // The subscription comes before the first dump, so that no change falls between the two.
        let watcher = Netlink::watcher().context("cannot watch interfaces over netlink")?;
        let mut interfaces = Interfaces::new(programs, places, options)?;
        interfaces
            .topology
            .resync(&mut interfaces.netlink)
            .context("cannot list interfaces over netlink")?;
        interfaces.reconcile(&mut facts)?;
        interfaces.settle(&mut facts);
        let mut capture = Self {
            engine: Engine::new(facts),
            hub: Hub::default(),
            recorder,
            standby: None,
            interfaces,
            ring,
            watcher,
            counters: Counters::default(),
            started: now(),
            last_loss: None,
            last_displaced: None,
            pace: Pace::default(),
            chores: Throttle::default(),
            full_audit: Throttle::default(),
            trims: Throttle::default(),
            recognitions: Throttle::default(),
            searches: Throttle::default(),
            conntrack: Throttle::default(),
            sysctls: Throttle::default(),
            follows_ports: options.ports().is_none(),
            stopping: false,
        };
        // Events from before every hook was in place are thrown away, because their queries would
        // have sightings missing.
        capture.ring.drain(
            whydns_common::RING_BYTES as usize / 64,
            &capture.interfaces.places,
            |_| {},
        );
        capture.ring.take_missed()?;
        capture.standby = Some(capture.ring.start_standby()?);
        capture.read_sysctls();
        capture.do_chores();
        Ok(capture)
    }

    /// Ends capture after this pass.
    pub fn stop(&mut self) {
        self.stopping = true;
    }

    /// Starts to send records to a new reader.
    pub fn subscribe(&mut self, subscriber: Subscriber) {
        self.watch_sends();
        self.refresh_blind_spots();
        self.hub.subscribe(subscriber, self.interfaces.names(), &mut self.engine);
    }

    /// Starts to keep the records of one probe's queries.
    pub fn open_probe_session(&mut self, id: ProbeId) {
        self.watch_sends();
        self.hub.open_probe_session(id, &mut self.engine);
    }

    fn watch_sends(&mut self) {
        self.interfaces.programs.watch_sends(now() + sends::AFTER_A_LOOK);
    }

    /// Whether a trace or a probe is waiting for records.
    fn is_followed(&self) -> bool {
        self.hub.has_readers() || !self.hub.probe_sessions.is_empty()
    }

    /// Counts the interfaces of each role and state.
    pub fn interface_counts(&self) -> Vec<(&'static str, &'static str, u64)> {
        self.interfaces.counts()
    }

    /// Makes passes until capture is stopped, and then reads what is left in the ring.
    fn run(&mut self, inbox: &Inbox) -> Result<()> {
        let mut links_changed = true;
        while !self.stopping {
            let drained = self.pass(links_changed)?;
            let (wait, waker) = self.next_pause(drained);
            let waker = match waker {
                Waker::Event => Some(self.ring.as_fd()),
                Waker::Bell => Some(self.ring.bell()),
                Waker::Nothing => None,
            };
            let watched = [self.watcher.as_fd(), inbox.as_fd()].into_iter().chain(waker);
            let mut fds: Vec<_> = watched.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            match poll(&mut fds, PollTimeout::try_from(wait).unwrap_or(PollTimeout::MAX)) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(error) => return Err(error).context("cannot wait for events"),
            }
            links_changed = fds[0].any().unwrap_or(true);
            let has_jobs = fds[1].any().unwrap_or(true);
            if has_jobs {
                // After a long pause the engine's time is behind, and a job may ask about the present.
                if self.engine.now() + Pace::longest(false) < now() {
                    self.pass(false)?;
                }
                inbox.run(self);
            }
        }
        let until = now();
        while self.pass(false)?.unfinished.is_some_and(|reached| reached < until) {}
        Ok(())
    }

    /// Chooses how long to wait after a pass, and what in the kernel may end that wait early.
    fn next_pause(&mut self, drained: Drained) -> (Duration, Waker) {
        if drained.unfinished.is_some() {
            return (Duration::ZERO, Waker::Nothing);
        }
        let has_readers = self.hub.has_readers();
        let short = self.pace.pause(now(), has_readers);
        let until_chores = self.chores.next.since(now()) + Duration::from_millis(1);

        let is_alert = self.pace.is_alert(now()) || self.pods_are_starting();
        if !self.is_followed() && !is_alert {
            (until_chores, Waker::Bell)
        } else if drained.events > 0 {
            // Under load, the ring would wake this thread once for each packet.
            (short, Waker::Nothing)
        } else if is_alert || self.engine.is_busy() {
            (Pace::longest(has_readers), Waker::Event)
        } else {
            (until_chores, Waker::Event)
        }
    }

    /// Takes in what has happened, and advances time as far as the ring has been drained.
    fn pass(&mut self, links_changed: bool) -> Result<Drained> {
        let began = now();
        if self.ring.take_news() {
            self.pace.heard_news(began);
        }
        let is_after_long_pause = self.engine.now() + Pace::longest(false) * 2 < began;
        // Links are followed after the drain, so that the last packets of a pod that has gone are
        // still known to be its own. Time must not advance before that.
        let size = if links_changed { PASS + self.ring.spilled() } else { BATCH };
        let mut batch = self.drain(size);
        // This tells of every loss before the pass began, and time advances no further than that.
        // An empty ring is no reason to skip it: the last pass may have read all that was left
        // after an overflow.
        self.note_missed()?;
        if links_changed {
            self.follow_links()?;
        }
        let mut events = 0;
        loop {
            events += batch.events;
            self.gather_facts(batch, began);
            if self.chores.fire(true, began, CHORES) {
                self.do_chores();
            }
            // The next pass may be as far off, so no finding is left for it.
            if is_after_long_pause && batch.unfinished.is_none() {
                self.record(|| Input::ReviewSoon);
                self.engine.tracker.review_soon();
            }
            self.advance(batch.unfinished.map_or(began, |reached| reached.min(began)));
            if batch.unfinished.is_none() || events >= PASS {
                break;
            }
            batch = self.drain(size);
        }
        let displaced = std::mem::take(&mut self.interfaces.displaced);
        self.count_loss(LossStage::Hook, displaced);
        self.hub.flush(began);
        if let Some(recorder) = &self.recorder {
            recorder.flush();
        }
        Ok(Drained { events, ..batch })
    }

    /// Gives the engine up to `limit` events from the ring.
    fn drain(&mut self, limit: usize) -> Drained {
        let Self { engine, recorder, started, .. } = self;
        if let Some(recorder) = recorder {
            recorder.facts(&engine.facts);
        }
        let drained = self.ring.drain(limit, &self.interfaces.places, |event| match event {
            RingEvent::Packet(seen) if seen.time >= *started => {
                if let Some(recorder) = recorder {
                    recorder.packet(seen);
                }
                engine.observe(seen);
            }
            RingEvent::Socket(used) if used.time >= *started => {
                if let Some(recorder) = recorder {
                    recorder.input(&Input::Socket(*used));
                }
                engine.socket_used(used);
            }
            _ => {}
        });
        self.pace.took(drained.bytes);
        drained
    }

    /// Moves the engine's time on, now that the ring has been drained up to `reached`.
    fn advance(&mut self, reached: Time) {
        let before = self.engine.now();
        let time = reached.before(SLACK);
        self.record(|| Input::Advance(time));
        self.engine.advance(time, &mut self.hub);
        self.hub.advance(&self.engine);
        let shed = self.engine.take_shed();
        if shed > 0 {
            self.engine.facts.shedding.add(before, now());
        }
        self.count_loss(LossStage::Table, shed);
    }

    /// Tells the engine and the readers of the events that did not get into the ring.
    fn note_missed(&mut self) -> Result<()> {
        let (lost, refused) = self.ring.take_missed()?;
        if let Some((count, since)) = lost {
            self.engine.facts.losses.add(since, now());
            self.count_loss(LossStage::Ring, count);
        }
        if let Some((count, since)) = refused {
            let pods = self.interfaces.places.take_refused();
            let facts = &mut self.engine.facts;
            facts.shedding.add(since, now());
            for id in pods {
                facts.pods.entry(id).and_modify(|pod| pod.losses.add(since, now()));
            }
            self.count_loss(LossStage::Ring, count);
        }
        Ok(())
    }

    fn count_loss(&mut self, stage: LossStage, count: u64) {
        if count > 0 {
            self.record(|| Input::EventsLost(count));
            self.hub.events_lost(stage, count);
            let last = if matches!(stage, LossStage::Hook) {
                &mut self.last_displaced
            } else {
                &mut self.last_loss
            };
            *last = Some(now());
        }
    }

    /// Applies the changes that netlink has announced, and attaches or detaches hooks to match.
    fn follow_links(&mut self) -> Result<()> {
        let Interfaces { topology, netlink, .. } = &mut self.interfaces;
        match self.watcher.changes().context("cannot follow interfaces over netlink")? {
            Some(changes) => changes.iter().for_each(|change| topology.apply(change)),
            None => {
                tracing::info!("netlink dropped changes; reading all interfaces again");
                topology.resync(netlink)?;
            }
        }
        self.interfaces.reconcile(&mut self.engine.facts)
    }

    /// Does the periodic work: freeing memory, checking hooks, and refreshing facts.
    fn do_chores(&mut self) {
        let shrunk = self.engine.shrink();
        if self.trims.fire(true, now(), TRIM) || shrunk {
            memory::release();
        }
        if self.recognitions.fire(true, now(), RECOGNITION) {
            self.recognise();
        }
        // Nothing announces a new tcx program, but a query with a sighting missing hints at one.
        let all = self.full_audit.fire(self.engine.take_missed_sighting(), now(), FULL_AUDIT);
        let facts = &mut self.engine.facts;
        let time = now();
        facts.calendar = Calendar { offset: Timestamp::now().as_nanosecond() - i128::from(time.0) };
        resolv::refresh(&mut facts.node);
        // A pod is remembered for as long as a record or a late reply can still name it.
        let patience = facts.settings.timeout + LINGER;
        facts.pods.retain(|_, pod| pod.gone.is_none_or(|gone| time < gone + patience));
        facts.probes.expire(time, patience);
        self.interfaces.audit(all, facts);
        self.counters.sample_conntrack(now, facts);
        self.counters.sample_allowances(time, facts);
        self.interfaces.programs.flush_log();
        if self.is_followed() || sends::are_likely_to_fail(&self.engine.facts, time) {
            self.watch_sends();
        }
        self.interfaces.programs.stop_needless_probes(time);
        self.follow_into_pods();
        self.refresh_blind_spots();
        self.hub.tidy(time, &mut self.engine);
    }

    pub(super) fn refresh_blind_spots(&mut self) {
        let time = now();
        let spots = blind::spots(
            &self.interfaces,
            &self.engine.facts,
            self.last_loss,
            self.last_displaced,
            time,
        );
        self.record(|| Input::BlindSpots(time, spots.clone()));
        self.engine.set_blind_spots(spots, time, &mut self.hub);
    }

    /// With `--record`, writes the facts and then the input that the engine is about to get.
    fn record(&mut self, input: impl FnOnce() -> Input) {
        if let Some(recorder) = &mut self.recorder {
            recorder.facts(&self.engine.facts);
            recorder.input(&input());
        }
    }
}
