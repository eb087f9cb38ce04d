framework:
  secret: test
  serializer: {enabled: true}
  property_info: {enabled: true}
  messenger:
    reset_on_message: true
    serializer: {default_serializer: messenger.transport.symfony_serializer}
    default_bus: command.bus
    buses: {command.bus: ~}
    failure_transport: failed
    transports:
      async:
        dsn: '%env(ASYNC_DSN)%'
        retry_strategy: {max_retries: 2, delay: 50, multiplier: 1}
      failed:
        dsn: '%env(FAILED_DSN)%'
        retry_strategy: {delay: 0}
      php_serialized:
        dsn: '%env(ASYNC_DSN)%'
        serializer: messenger.transport.native_php_serializer

services:
  _defaults: {autowire: true, autoconfigure: true}
  App\Handlers:
    tags:
      - {name: messenger.message_handler, handles: App\Message\PlaceOrder, method: order}
      - {name: messenger.message_handler, handles: App\Message\Ping, method: ping}
      - {name: messenger.message_handler, handles: App\Message\Charge, method: audit, priority: 1}
      - {name: messenger.message_handler, handles: App\Message\Charge, method: charge}
  App\SendCommand:
    arguments: ['@messenger.receiver_locator']
  App\Journal:
    tags:
      - {name: kernel.event_listener, event: Symfony\Component\Messenger\Event\WorkerMessageReceivedEvent}
