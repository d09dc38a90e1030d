//! Calling the client's blocking methods from async code.

use xceclient::Client;

/// Runs `work` on the blocking pool. The client's methods that take several requests need this.
pub async fn blocking<T: Send + 'static>(
    client: &Client,
    work: impl FnOnce(Client) -> xceclient::Result<T> + Send + 'static,
) -> xceclient::Result<T> {
    let client = client.clone();
    let done = tokio::task::spawn_blocking(|| work(client)).await;
    done.map_err(|panic| xceclient::Error::System(panic.to_string()))?
}
