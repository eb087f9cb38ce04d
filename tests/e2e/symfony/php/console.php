<?php

/** A Symfony application, with the framework's own messenger:* commands. It works in the current directory. */

namespace App;

use App\Message\{Address, Charge, Ping, PlaceOrder, TenantStamp};
use Psr\Container\ContainerInterface;
use Symfony\Bundle\FrameworkBundle\Console\Application;
use Symfony\Bundle\FrameworkBundle\FrameworkBundle;
use Symfony\Component\Config\Loader\LoaderInterface;
use Symfony\Component\Console\Command\Command;
use Symfony\Component\Console\Input\InputInterface;
use Symfony\Component\Console\Output\OutputInterface;
use Symfony\Component\Messenger\Envelope;
use Symfony\Component\Messenger\Event\WorkerMessageReceivedEvent;
use Symfony\Component\Messenger\Stamp\{BusNameStamp, DelayStamp, RedeliveryStamp};

require 'Symfony/Bundle/FrameworkBundle/autoload.php';
foreach (['Console', 'Messenger', 'PropertyAccess', 'PropertyInfo', 'Serializer', 'Yaml'] as $component) {
    require_once "Symfony/Component/$component/autoload.php";
}
require __DIR__.'/messages.php';

/** Writes down what the handlers do, for the test to read. */
final class Journal
{
    private static Envelope $envelope;

    public function __invoke(WorkerMessageReceivedEvent $event): void
    {
        self::$envelope = $event->getEnvelope();
    }

    public static function write(string $handler, array $facts = []): void
    {
        $entry = $facts + [
            'side' => 'php',
            'handler' => $handler,
            'at' => microtime(true),
            'retries' => RedeliveryStamp::getRetryCountFromEnvelope(self::$envelope),
            'tenant' => self::$envelope->last(TenantStamp::class)?->tenant,
        ];
        file_put_contents('calls.log', json_encode($entry)."\n", FILE_APPEND);
    }
}

final class Handlers
{
    public function order(PlaceOrder $order): void
    {
        $dates = ['placedAt' => $order->placedAt->format('Y-m-d\TH:i:s.uP'), 'deliverOn' => $order->deliverOn->format('Y-m-d')];
        Journal::write('order', ['fields' => $dates + (array) $order]);
    }

    public function ping(Ping $ping): void
    {
        Journal::write('ping');
    }

    public function audit(Charge $charge): string
    {
        Journal::write('audit');

        return 'audited';
    }

    public function charge(Charge $charge): void
    {
        Journal::write('charge');
        if (!file_exists('repaired')) {
            throw new \RuntimeException('PHP was declined');
        }
    }
}

final class SendCommand extends Command
{
    protected static $defaultName = 'send';

    public function __construct(private ContainerInterface $transports)
    {
        parent::__construct();
        $this->addArgument('message')->addOption('delay', mode: 2, default: 0)->addOption('to', mode: 2, default: 'async');
    }

    protected function execute(InputInterface $input, OutputInterface $output): int
    {
        $message = match ($input->getArgument('message')) {
            'ping' => new Ping(),
            'charge' => new Charge(7),
            'order' => new PlaceOrder(
                orderId: 7,
                customerNote: 'žluťoučký / "kůň" 🐎',
                totalPrice: '19.90',
                placedAt: new \DateTimeImmutable('2030-03-04T05:06:07+02:00'),
                deliverOn: new \DateTimeImmutable('2030-03-09T00:00:00+02:00'),
                shippingAddress: new Address('110 00'),
                countsBySku: ['red_hat' => 1, 'blueHat' => 2],
                giftOptions: [],
            ),
        };
        $stamps = [new BusNameStamp('command.bus'), new TenantStamp('acme'), new DelayStamp((int) $input->getOption('delay'))];
        $this->transports->get($input->getOption('to'))->send(new Envelope($message, $stamps));

        return self::SUCCESS;
    }
}

final class Kernel extends \Symfony\Component\HttpKernel\Kernel
{
    public function registerBundles(): iterable
    {
        return [new FrameworkBundle()];
    }

    public function registerContainerConfiguration(LoaderInterface $loader): void
    {
        $loader->load(__DIR__.'/messenger.yaml');
    }

    public function getProjectDir(): string
    {
        return getenv('PROJECT_DIR');
    }
}

exit((new Application(new Kernel('prod', false)))->run());
