//! The messages of logins, revocation, renewal and `xcectl doctor`.

use xce_model::users::Revocation;

use super::*;

pub const CREDENTIAL: CredentialId = CredentialId { issued_at: Timestamp(5), random: 6 };

pub fn requests() -> Vec<Request> {
    let revocations =
        [Revocation::One(CREDENTIAL), Revocation::User(s("u")), Revocation::Host(s("h"))];
    let access =
        revocations.map(Access::Revoke).into_iter().chain([Access::Login { user: s("u") }]);
    access.map(Request::Access).chain([Request::ControllerStatus(())]).collect()
}

pub fn answers() -> Vec<Answer> {
    let vitals = ControllerStatus {
        oldest_version: 1,
        newest_version: 2,
        release: s("r"),
        name: s("n"),
        now: Timestamp(3),
        free_disk: Size(4),
        has_room: true,
        leader: Err(s("w")),
        others: vec![s("a")],
    };
    let kind = EventKind::Administered { user: s("u"), action: s("a") };
    let events = vec![Event { sequence: 1, at: Timestamp(2), kind }];
    let events = Reply::Events { events, cursor: 3, newest: 4 };
    [Reply::Renewed(s("c")), Reply::ControllerStatus(vitals), events].map(Ok).into()
}
